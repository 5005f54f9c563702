PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow test-all gpu-kit test-gpu test-variants test-services test-vision test-install lint peers bench bench-gpu docs

install: $(INSTALLED)

# pip would compile the packages on one core, with their own tests. A few files are for other Pythons, and fail.
$(INSTALLED): pyproject.toml constraints-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints-dev.txt --editable '.[dev]'
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib backends runner schemas || true
	touch $@

demo: build/demo/.installed
	build/demo/bin/rowmill run jobs/quickstart.yaml
	build/demo/bin/rowmill show jobs/out/quickstart

# A venv of its own, without the tools for development and without the JAX back end.
WITHOUT_JAX := import tomllib; declared = tomllib.load(open("pyproject.toml", "rb")); \
	needed = declared["build-system"]["requires"] + declared["project"]["dependencies"]; \
	print(*(each for each in needed if not each.startswith("jax")), sep="\n")
build/demo/.installed: pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv $(@D)
	$(PYTHON) -c '$(WITHOUT_JAX)' > $(@D)/requirements.txt
	$(@D)/bin/pip install --no-compile --constraint constraints-dev.txt --requirement $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --no-deps --no-build-isolation --no-compile --editable .
	touch $@

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: $(INSTALLED)
	$(PYTEST) -m 'not slow' $(ARGS)

# pytest ends with 5 if none of the tests that ARGS picks is slow.
test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(ARGS) || test $$? = 5

test-all: $(INSTALLED)
	$(PYTEST) $(ARGS)

# One archive that tests and times rowmill on a GPU machine with no network.
gpu-kit: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu.kit.build $(ARGS)

# The two GPU targets install nothing. They run this checkout in .venv if there is one, and otherwise in $(PYTHON).
ON_GPU := PYTHONPATH="$(CURDIR)/build/typing$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1 \
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))

# Most of the time goes into compiling, so several processes share the GPU.
test-gpu: build/typing
	ROWMILL_TEST_GPU=1 $(ON_GPU) -m pytest tests/gpu --ignore tests/gpu/test_compiling.py \
		--numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

# SIZE, WORKLOADS and PEERS say what to run.
bench-gpu: build/typing
	$(ON_GPU) -m benchmarks.gpu $(if $(SIZE),--sizes $(SIZE)) \
		$(if $(WORKLOADS),--workloads $(WORKLOADS)) $(if $(PEERS),--peers $(PEERS)) $(ARGS)

# Compiles the CUDA kernels with each tile under each epilogue, for six GPUs and both half types. Needs no GPU.
test-variants: $(INSTALLED)
	ROWMILL_TEST_EVERY_VARIANT=1 $(BIN)/pytest tests/gpu/test_compiling.py --numprocesses auto $(ARGS)

# The storage, Ray and server tests again, against real servers, and the manual's recipes under their schedulers.
# Needs micromamba, npm and Debian's apt.
SERVICES := $(CURDIR)/build/services/bin:$(CURDIR)/build/services/node_modules/.bin:$(CURDIR)/build/ollama/bin
SERVICES := $(SERVICES):$(CURDIR)/build/slurm/usr/bin:$(CURDIR)/build/slurm/usr/sbin:$(CURDIR)/build/commands
test-services: $(INSTALLED) build/services build/ollama build/slurm build/airflow build/kubernetes-validate
	PATH="$(SERVICES):$$PATH" ROWMILL_TEST_SERVICES=1 \
		$(BIN)/pytest tests/runner/output/test_storage.py tests/runner/execute/test_ray.py tests/backends/server/test_backend.py \
		tests/test_scheduling.py $(ARGS)

# Debian's packages are unpacked and not installed, so no service starts and no root is needed.
SLURM := slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge
build/slurm:
	rm -rf $@.new && mkdir -p $@.new
	cd $@.new && apt-get download $$(apt-get install --simulate --reinstall --no-install-recommends $(SLURM) | awk '/^Inst/ {print $$2}')
	cd $@.new && for package in *.deb; do dpkg --extract $$package . && rm $$package || exit 1; done
	mv $@.new $@

# Airflow and the schemas of Kubernetes get a venv each, of which only the command goes on the path. uv installs them,
# since pip searches for Airflow's versions for many minutes.
build/airflow: PACKAGES := apache-airflow==3.3.2
build/kubernetes-validate: PACKAGES := kubernetes-validate==1.37.0
build/airflow build/kubernetes-validate:
	$(PYTHON) -m venv $@
	($@/bin/pip install --quiet uv && $@/bin/uv pip install --quiet --python $@/bin/python $(PACKAGES)) || (rm -r $@ && false)
	mkdir -p build/commands && ln -sf ../$(@F)/bin/$(@F) build/commands/

build/services: | $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints-dev.txt --editable '.[gcs,azure]' gcp-storage-emulator
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs 'llama.cpp=*=cpu*'
	npm install --silent --prefix $@ azurite || (rm -r $@ && false)

# Ollama brings its own ggml, and fails beside llama.cpp's.
build/ollama:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge 'ollama=*=cpu*'

# torchvision needs the torch that it was built for, so it gets a venv of its own.
test-vision: build/vision/.installed
	ROWMILL_TEST_VISION=1 build/vision/bin/pytest tests/backends/torch/test_image_encoder.py $(ARGS)

build/vision/.installed: pyproject.toml
	$(PYTHON) -m venv build/vision
	build/vision/bin/pip install --quiet --editable '.[vision,lora]' pytest hypothesis
	touch $@

# The wheel, a git URL and the lower bounds, each in a fresh venv. The git URL gives the last commit.
test-install: $(INSTALLED)
	ROWMILL_TEST_INSTALL=1 $(BIN)/pytest tests/test_install.py $(ARGS)

lint: $(INSTALLED) build/typing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/typing $(BIN)/lint-imports

# The other engines of the generation benchmark: a venv each, with the model converted.
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
CONVERTED := $(notdir $(MODEL))
peers: $(foreach peer,openvino llama_cpp ctranslate2,build/peers/$(peer)/$(CONVERTED))

# Nothing here reads images, and a torchvision built for another torch fails on import.
build/peers/openvino:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --constraint constraints-dev.txt openvino-genai 'optimum-intel[openvino]'
	$@/bin/pip uninstall --quiet --yes torchvision
	$@/bin/opt_in_out --opt_out

# Left to itself, the export would quantise a model of over a billion weights.
EXPORT := optimum-cli export openvino --model $(MODEL) --task text-generation-with-past
build/peers/openvino/$(CONVERTED): | build/peers/openvino
	$(@D)/bin/$(EXPORT) --weight-format fp16 $@/16bit
	$(@D)/bin/$(EXPORT) --weight-format int8 $@/int8

build/peers/llama_cpp:
	$(PYTHON) -m venv $@
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $@/bin/pip install --quiet --no-cache-dir --no-binary llama-cpp-python llama-cpp-python

build/peers/llama_cpp/$(CONVERTED): | build/peers/llama_cpp $(INSTALLED)
	mkdir $@
	$(BIN)/python -m benchmarks.peers.gguf_export $(MODEL) $@/F16.gguf
	$(@D)/bin/python -m benchmarks.peers.llama_cpp_context $@/F16.gguf Q8_0 Q4_K_M

build/peers/ctranslate2:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --constraint constraints-dev.txt ctranslate2 torch transformers

build/peers/ctranslate2/$(CONVERTED): | build/peers/ctranslate2
	$(@D)/bin/ct2-transformers-converter --model $(MODEL) --quantization float32 --output_dir $@

# GSM8K is a folder with train.jsonl and test.jsonl, for the prompts. WIKITEXT is wiki.test.raw, for the divergences.
bench: $(INSTALLED) peers
	$(BIN)/python -m benchmarks.generation --model $(MODEL) $(if $(GSM8K),--gsm8k '$(GSM8K)') \
		$(if $(WIKITEXT),--wikitext '$(WIKITEXT)') $(ARGS)

# The other benchmarks, by their module's name: make bench-evaluation
bench-%: $(INSTALLED)
	$(BIN)/python -m benchmarks.$* $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python -m tests.job_reference
	$(BIN)/python -m tests.model_reference

# The source folders under their installed names, for mypy, import-linter, editors and the GPU targets.
build/typing:
	mkdir -p $@/rowmill
	for folder in schemas backends runner jobs; do ln -sfn ../../../$$folder $@/rowmill/$$folder; done
