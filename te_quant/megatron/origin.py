"""What the files around a saved Megatron checkpoint say: which step is the latest, and what model it holds."""

from dataclasses import fields
from importlib import import_module
from pathlib import Path

from te_quant.documents import read_bytes, read_json, user_path
from te_quant.errors import QuantizationError
from te_quant.megatron.blueprint import Blueprint
from te_quant.megatron.job import Job
from te_quant.megatron.run_folder import SETTINGS, checkpoints
from te_quant.megatron.settings import Settings
from te_quant.weights.checkpoint import Location

_TRACKER, _RUN_CONFIG = "latest_checkpointed_iteration.txt", "run_config.yaml"


def find_step(path: Path) -> Path:
    """The folder of one saved step: `path`, or the latest in a folder of `te-quant train` or of Megatron-LM."""
    step = path = user_path(path).resolve()
    if (path / SETTINGS).is_file():
        if not (saved := checkpoints(path, "qat")):
            raise QuantizationError(f"{path} holds no step of QAT yet; let te-quant train run on.")
        step = saved[-1][1]
    elif (path / _TRACKER).is_file():
        latest = read_bytes(path / _TRACKER).decode("utf-8-sig", "replace").strip()
        step = path / (f"iter_{int(latest):07d}" if latest.isdigit() else latest)
    return step


def find_origin(step: Path, source: Location | None) -> tuple[Blueprint, Settings | None]:
    """What to export the step as, and the settings that it was trained with if they were recorded."""
    blueprint = None if source is None else Blueprint.read(source)
    if (step / _RUN_CONFIG).is_file():
        settings = _megatron_lm_settings(step / _RUN_CONFIG)
        blueprint = blueprint or Blueprint.describing(settings)
        # These are no fields of Megatron's config, so the file does not have them.
        settings = {name: value for name, value in blueprint.settings.items() if name.startswith("yarn_")} | settings
    elif (step.parent / SETTINGS).is_file():
        trained, model = _run_model(step.parent / SETTINGS)
        if blueprint is None and model and Path(model).is_absolute() and not Path(model).is_dir():
            raise QuantizationError(f"the run's model is no longer in {model}; name its folder with --source.")
        settings, blueprint = trained.settings, blueprint or (Blueprint.read(model) if model else trained)
    elif blueprint is None:
        raise QuantizationError(
            f"{step} has no {_RUN_CONFIG} to say what model it holds; name its Hugging Face model with --source."
        )
    else:
        return blueprint, None
    blueprint.require(settings)
    return blueprint, settings


def _megatron_lm_settings(path: Path) -> Settings:
    yaml = import_module("yaml")  # which comes with transformers
    try:
        model = yaml.safe_load(read_bytes(path))["model"]
        settings = model | model.get("transformer", {})
        return settings | {"activation_func": settings["activation_func"]["_target_"].rpartition(".")[2]}
    except (yaml.YAMLError, KeyError, TypeError, RecursionError) as error:
        raise QuantizationError(f"{path} does not describe a GPT model ({error!r}); copy it again.") from error


def _run_model(path: Path) -> tuple[Blueprint, str | None]:
    run = read_json(path)
    try:
        config = run["config"] if "model" in run else Job(**{f.name: run[f.name] for f in fields(Job)}).config
        return Blueprint(config), run.get("model")
    except (KeyError, TypeError) as error:
        raise QuantizationError(f"{path} is not the settings of a te-quant run ({error!r}); copy it again.") from error
