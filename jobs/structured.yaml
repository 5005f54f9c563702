# Typed answers: out_json is a struct with the fields of this schema.
extends: quickstart.yaml
input:
  limit: 16
prompt:
  template: "{{ question }} Reply as JSON, with a short answer and whether you are sure."
sampling:
  max_new_tokens: 100
  json_schema:
    type: object
    properties:
      answer: {type: string, maxLength: 60}
      sure: {type: boolean}
    required: [answer, sure]
output:
  uri: out/structured
