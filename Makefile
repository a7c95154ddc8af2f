PYTHON ?= python3
BIN := .venv/bin
UV := .tools/uv/bin/uv
WITH_DOCKER := scripts/docker-engine run
PYTEST := $(WITH_DOCKER) $(BIN)/pytest
WORKERS ?= 2
PARALLEL := --numprocesses $(WORKERS) --dist loadfile
# The tests start hundreds of services, each of which would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

# Every target is a command, but for the folders .venv and .tools.
.PHONY: $(shell sed -n "s/^\([a-z][a-z0-9-]*\):.*/\1/p" Makefile)

install: .venv/installed

# Debian's and Ubuntu's Python can make no environment without a second package.
$(UV):
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/debian-packages python3-venv
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

# Compiled, or a service that may write no bytecode takes a second longer to start.
.venv/installed: requirements.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv -r requirements.txt --editable .
	touch $@

# Built ahead, so that no test's timeout has to allow for it.
images: install
	scripts/docker-engine images
	$(WITH_DOCKER) $(BIN)/python scripts/build_sandbox_image.py

demo: install
	@$(WITH_DOCKER) $(BIN)/python examples/demo/demo.py

demo-console: install
	@$(WITH_DOCKER) $(BIN)/python examples/console/demo.py

readme: images
	$(WITH_DOCKER) $(BIN)/python scripts/record_readme.py
	scripts/debian-packages chromium fonts-inter fonts-jetbrains-mono
	$(WITH_DOCKER) $(BIN)/python examples/console/screenshots.py

# All of tests/ that is not marked slow or live, but for two folders that start many services.
test: images
	$(PYTEST) $(PARALLEL) --ignore tests/integration/cli --ignore tests/integration/tenants

test-cli: images
	$(PYTEST) $(PARALLEL) tests/integration/cli

test-tenants: images
	$(PYTEST) $(PARALLEL) tests/integration/tenants

test-sandbox-frontends: images
	scripts/debian-packages chromium
	$(PYTEST) $(PARALLEL) -m slow tests/integration/sandbox_frontends

test-operator: images
	scripts/debian-packages prometheus
	$(PYTEST) $(PARALLEL) -m slow tests/integration/operator

test-checkpoints: images
	$(PYTEST) $(PARALLEL) -m slow tests/integration/checkpoints tests/driver_contract

test-gvisor: install
	scripts/with-gvisor $(BIN)/pytest $(PARALLEL) -m 'contract or gvisor'

test-engines: test-gvisor test-docker28 test-podman test-cgroup2 test-rootless

ON_ENGINE := $(WITH_DOCKER) scripts/engines/run

test-docker28: images
	$(ON_ENGINE) docker28 $(BIN)/pytest -m contract

test-podman: images
	$(ON_ENGINE) podman $(BIN)/pytest -m 'contract or podman'

# Emulation is slow, so these get the tests of limits, confinement and a restart.
EMULATED_TESTS := tests/integration/sandbox -m contract \
	-k '(conformance_limits or containment or killed_service) and not (busybox or disk or image)'

test-cgroup2: images
	$(ON_ENGINE) cgroup2 $(BIN)/pytest $(EMULATED_TESTS)

test-rootless: images
	$(ON_ENGINE) rootless-cgroup1 $(BIN)/pytest -m slow tests/integration/engines/test_rootless.py
	$(ON_ENGINE) rootless $(BIN)/pytest $(EMULATED_TESTS)

test-unit: install
	$(BIN)/pytest $(PARALLEL) tests/unit

# It misses what runs in a container, in a process that a test kills, or in a sandbox service
# that the command line starts, which is given few variables.
coverage: images
	$(BIN)/coverage erase
	$(WITH_DOCKER) $(BIN)/coverage run -m pytest $(PARALLEL)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

test-chaos: images
	scripts/with-servers $(PYTEST) -m slow --numprocesses 3 --dist loadfile -rP tests/chaos

# The cluster's own tests, and then one machine's, on a cluster.
test-cluster: images
	scripts/debian-packages chromium nginx-light
	scripts/with-tools scripts/with-servers $(PYTEST) $(PARALLEL) \
		-m slow tests/integration/store tests/integration/cluster
	scripts/with-servers $(PYTEST) $(PARALLEL) \
		-p tests.integration.cluster.everywhere tests/integration/tasks tests/integration/tools/test_memory.py tests/integration/tools/test_notes.py

release-database: images
	$(PYTEST) tests/store/write_database.py

# What `buf breaking` compares with. It is committed, since a checkout may have no history.
release-protos: install
	$(BIN)/buf build --exclude-source-info --output protos/release.binpb

test-compose: images
	scripts/with-tools $(PYTEST) -m slow tests/integration/packaging/test_compose.py

test-compose-cluster: images
	$(WITH_DOCKER) scripts/build-server-images
	scripts/with-tools $(PYTEST) -m slow tests/integration/packaging/test_compose_cluster.py

.tools/helm:
	micromamba create --quiet --yes --prefix $@ --channel conda-forge kubernetes-helm

test-chart: install | .tools/helm
	PATH=$(CURDIR)/.tools/helm/bin:$$PATH $(BIN)/pytest -m slow tests/kubernetes/test_templates.py

test-kubernetes: images
	$(WITH_DOCKER) scripts/test-kubernetes $(BIN)/pytest $(PARTS)

test-eval: images
	$(PYTEST) -m slow tests/integration/packaging/test_eval.py

.tools/mcp/installed:
	command -v npm >/dev/null || scripts/debian-packages nodejs npm
	npm install --prefix .tools/mcp --silent --no-package-lock --no-audit --ignore-scripts \
		@modelcontextprotocol/server-everything@2026.8.31
	touch $@

# MCP's reference server needs Node, and memory's embedding model is downloaded.
test-reach: images .tools/mcp/installed
	$(PYTEST) -m slow tests/integration/tools/test_mcp.py tests/integration/tools/test_memory.py

test-peers: images
	$(PYTEST) $(PARALLEL) -m slow tests/integration/peers

# MCP's conformance suite needs Node 22 or newer.
.tools/protocols/installed:
	micromamba create --quiet --yes --prefix .tools/protocols --channel conda-forge 'nodejs>=22'
	PATH=$(CURDIR)/.tools/protocols/bin:$$PATH npm install --prefix .tools/protocols --silent \
		--no-package-lock --no-audit --ignore-scripts \
		@modelcontextprotocol/conformance@0.1.16 @modelcontextprotocol/sdk@1.32.3
	touch $@

test-protocols: images .tools/protocols/installed
	scripts/debian-packages nginx-light
	$(PYTEST) -m slow tests/integration/frontends/test_nginx.py tests/integration/frontends/test_mcp_peers.py

# The folders whose tests lean most on libraries.
LOWEST_TESTS := tests/unit $(addprefix tests/integration/,cli client frontends model tools test_reports secrets store telemetry)
test-lowest: images
	scripts/lowest-versions $(UV) .venv-lowest
	.venv-lowest/bin/pytest -m slow tests/integration/packaging/test_lowest.py
	$(WITH_DOCKER) .venv-lowest/bin/pytest $(PARALLEL) $(LOWEST_TESTS)
	scripts/with-servers $(WITH_DOCKER) .venv-lowest/bin/pytest -m slow \
		tests/integration/store/test_store.py tests/integration/cluster/test_replicas.py

test-install: images
	$(PYTEST) -m slow tests/integration/packaging/test_install.py

clients/typescript/node_modules/installed: clients/typescript/package.json
	command -v npm >/dev/null || scripts/debian-packages nodejs npm
	cd clients/typescript && npm install --silent --no-audit --ignore-scripts
	touch $@

test-sdk: images clients/typescript/node_modules/installed
	$(PYTEST) -m slow tests/integration/sdk

# Left to choose, Debian gives gRPC a protobuf 1.3, which panics on the generated messages.
test-go: images
	scripts/debian-packages golang-go golang-google-grpc-dev golang-google-protobuf-dev \
		golang-github-golang-protobuf-1-5-dev protoc-gen-go protoc-gen-go-grpc \
		default-jdk-headless protobuf-compiler protobuf-compiler-grpc-java-plugin \
		libgrpc-java libprotobuf-java libgeronimo-annotation-1.3-spec-java
	$(PYTEST) -m slow tests/integration/frontends/test_languages.py

test-toolchains: images
	scripts/docker-engine images toolchains
	$(PYTEST) -m slow tests/integration/sandbox/test_toolchains.py

test-recipes: images
	{ command -v curl && command -v jq; } >/dev/null || scripts/debian-packages curl jq
	scripts/with-tools $(PYTEST) -m slow tests/integration/frontends/test_recipes.py tests/integration/packaging/test_recipes.py

test-projects: images
	$(PYTEST) --numprocesses $(WORKERS) --dist loadfile -m slow tests/integration/projects

test-branches: images
	$(PYTEST) --numprocesses $(WORKERS) --dist loadfile -m slow tests/integration/branches

test-code: images
	$(PYTEST) $(PARALLEL) -m slow tests/integration/code

test-previews: images
	scripts/debian-packages chromium nginx-light
	$(PYTEST) $(PARALLEL) -m slow tests/integration/previews

test-console: images
	scripts/debian-packages chromium
	$(PYTEST) $(PARALLEL) -m slow tests/integration/console

test-verdicts: images
	$(PYTEST) $(PARALLEL) -m slow tests/integration/verification

test-setup-cache: images
	$(PYTEST) $(PARALLEL) -m slow tests/integration/setup_cache

test-runners: images
	$(WITH_DOCKER) scripts/build-runners-image
	$(PYTEST) $(PARALLEL) -m slow tests/integration/test_reports

test-live: images
	$(PYTEST) -m live

test-real-model: images
	scripts/real-model .tools/real-model $(UV)
	$(PYTEST) -m slow tests/integration/model/test_real_model.py

# Vercel's SDK needs Python 3.12 or newer, so it gets an environment of its own.
NEWER_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.1[2-9]*/bin/python) 3.12)
test-vercel: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(NEWER_PYTHON) .venv-vercel
	$(UV) pip install --quiet --python .venv-vercel -r requirements.txt --editable .
	.venv-vercel/bin/pytest -m slow tests/integration/model/test_vercel.py

# Inspect holds back libraries that the other extras use, so it gets an environment of its own.
test-inspect: images
	$(UV) venv --quiet --allow-existing --python $(BIN)/python .venv-inspect
	$(UV) pip install --quiet --compile-bytecode --python .venv-inspect \
		-r requirements-inspect.txt --editable .
	$(WITH_DOCKER) .venv-inspect/bin/pytest -m slow tests/integration/inspect

# For the Python of the test image, in which the peer runs.
.tools/peers: | $(UV)
	$(UV) pip install --quiet --target $@ --python-version 3.11 swe-rex==1.4.0 aiohttp \
		--python-platform $(subst arm64,aarch64,$(shell uname -m))-unknown-linux-gnu

.tools/mini-swe-agent: | $(UV)
	$(UV) venv --quiet --python $(PYTHON) $@
	$(UV) pip install --quiet --compile-bytecode --python $@ mini-swe-agent==2.4.6

bench: install .tools/peers .tools/mini-swe-agent
	scripts/docker-engine images
	scripts/debian-packages chromium
	scripts/with-servers $(WITH_DOCKER) $(BIN)/python -m benchmarks $(ROWS)

bench-docker28: images
	$(ON_ENGINE) docker28 $(BIN)/python -m benchmarks start throwaway fork_start

eval: install
	@$(WITH_DOCKER) $(BIN)/python -m evals $(TASKS) $(addprefix --strategy ,$(STRATEGIES))

.tools/eslint/installed:
	command -v npm >/dev/null || scripts/debian-packages nodejs npm
	npm install --prefix .tools/eslint --silent --no-package-lock --no-audit --ignore-scripts \
		eslint@9.39.5 @eslint/js@9.39.5 globals@17.15.1 typescript@5.9.3 typescript-eslint@8.79.0
	touch $@

lint: install .tools/eslint/installed clients/typescript/node_modules/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd clients/typescript && npm run --silent lint
	NODE_PATH=.tools/eslint/node_modules .tools/eslint/node_modules/.bin/eslint .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against protos/release.binpb
	scripts/check-protos

protos: install
	scripts/generate-protos

pins: | $(UV)
	echo inspect-ai | $(UV) pip compile --quiet --universal --python-version 3.11 --all-extras \
		--excludes - --group dev --no-header --no-annotate pyproject.toml -o requirements.txt
	$(UV) pip compile --quiet --universal --python-version 3.11 --extra inspect \
		--group inspect-tests --no-header --no-annotate pyproject.toml -o requirements-inspect.txt
