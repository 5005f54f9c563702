"""A tiny model that really calls tools, in any process and on any back end, and tools for it.

Its weights make each token lead to a few next ones. Its layers stay random, so the whole context decides among those.
"""

import torch

from tests.support.models import random_model
from tests.support.texts import VOCABULARY, byte_level_tokenizer

# The second is not as the template would write it.
ADD_ONE, ADD_TWO = '{"name": "add", "arguments": {"amount": 1}}', '{"name":"add","arguments":{"amount":2}}'
ANSWERS = ("Done.", "Perhaps.")
THOUGHT = "Hmm."
ROLES = tuple(f"<|{role}|>" for role in ("system", "user", "assistant", "tool"))


def template(thought=""):
    """`thought` is the Jinja that writes a message's thought."""
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
        "{% for m in messages %}{{ '<|' + m.role + '|>' }}" + thought + "{{ m.content }}"
        "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>\n"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


_THOUGHT = "<think>{{ m.reasoning_content }}</think>"
KEEPS_THOUGHTS = template("{% if m.reasoning_content %}" + _THOUGHT + "{% endif %}")
# As Qwen3's does.
DROPS_THOUGHTS_BEFORE_A_USER = template(
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    + _THOUGHT
    + "{% endif %}"
)

TOOLS = '''
def add(amount: int) -> str:
    """Add to the pile.

    Args:
        amount: How many sacks.
    """
    return f"the old mill has {amount + 10} sacks"
'''
ENVIRONMENT = '''
import random

class Pile:
    def reset(self, goal, **others):
        self.goal, self.sacks = goal, random.randrange(100)
        return f" There are {self.sacks}."

    def add(self, amount: int) -> int:
        """Add to the pile.

        Args:
            amount: How many sacks.
        """
        self.sacks += amount
        return self.sacks

    def get_reward(self):
        return self.sacks / self.goal
'''


def save_agent(
    folder, calls=(ADD_ONE, ADD_TWO), answers=ANSWERS, chat_template=None, eagerness=1, noise=1, family="llama", **sizes
):
    """Save a model whose turn is one of `calls` or of `answers`. Under a template with thoughts it thinks first.

    `eagerness` is about the logit by which a call leads each answer, and `noise` scales what the context adds.
    """
    chat_template = chat_template or template()
    openings = [*["<tool_call>"] * bool(calls), *answers]
    following = {"<|assistant|>": openings, "<tool_call>": calls, "</tool_call>": ["</s>"]}
    following |= {call: ["</tool_call>"] for call in calls} | {answer: ["</s>"] for answer in answers}
    if "<think>" in chat_template:
        following |= {"<|assistant|>": ["<think>"], "<think>": [THOUGHT], THOUGHT: ["</think>"], "</think>": openings}
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(list(ROLES), special_tokens=True)
    tokenizer.add_tokens([token for token in following if token not in ROLES])
    tokenizer.chat_template = chat_template
    sizes = {"vocab_size": VOCABULARY + 32, "max_position_embeddings": 1024, "tie_word_embeddings": False} | sizes
    model = random_model(family, **sizes)
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    with torch.no_grad():
        embeddings *= 4
        for axis, (token, nexts) in enumerate(following.items()):
            embeddings[:, axis], head[:, axis] = 0, 0
            embeddings[tokenizer.convert_tokens_to_ids(token)] = 40 * torch.eye(embeddings.shape[1])[axis]
            for successor in tokenizer.convert_tokens_to_ids(list(nexts)):
                head[successor, axis] = 6 + eagerness / 7 * (
                    successor == tokenizer.convert_tokens_to_ids("<tool_call>")
                )
        head[:, len(following) :] *= noise
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
