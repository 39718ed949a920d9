PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-slow stock lint

setup: .venv/requirements.done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.done: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

demo: setup
	$(BIN)/python dpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data demo --run-dir runs/demo \
		--batch-size 8 --max-steps 12 --lr 2e-5 --eval-size 48 --eval-every 4

test: .venv/requirements-dev.done
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -q -m "not slow"

test-slow: .venv/requirements-dev.done
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -q -m slow

stock: setup
	$(BIN)/python -c "from common.run import edits; edits.write_stock()"

lint: .venv/requirements-dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
