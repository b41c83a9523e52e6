"""Models for a Trainer that fine-tune a causal language model: on labelled tokens, or on preferences."""

import copy
import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fastnlp_ds.authorship import modules_of
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.hf import quantized
from fastnlp_ds.hf.models import arguments_of, is_causal
from fastnlp_ds.lm import adapters, hooks, reading, runs, trial
from fastnlp_ds.lm import reference as references
from fastnlp_ds.lm.generation import answers, checked
from fastnlp_ds.lm.packing import BY_ROW, Batch
from fastnlp_ds.lm.scoring import Route, Scores
from fastnlp_ds.lm.shortcuts import fused

_NOISE = re.compile("dropout|layerdrop|pdrop|jitter_noise")  # rates that Transformers' layers apply by a function
_NOT_PASSED_ON = {"input_ids", "labels", "use_cache", "return_dict"}


class CausalLM(nn.Module):
    """Trains a Transformers causal model, with or without peft, on the mean loss of all labelled tokens.

    Batches come from `pack`, or are padded and have an `attention_mask`. The head runs only where there is a label,
    and in chunks, and a prefix that packed rows share runs once. Before the first batch, a trial checks these
    shortcuts against the model's own forward. A batch that does not fit is taken a few documents at a time.

    :param generation: arguments of `generate`, such as `max_new_tokens`, for evaluation. They outrank the model's
        generation config, and are not saved with it. The attribute of this name may be changed later.
    """

    states_loss_weight = True  # so a Trainer runs no trial of the loss
    cuts_its_batches = True  # and looks for no backbone to cut
    outputs_vary = True  # so an Evaluator gives a loader only the metrics that can read them

    def __init__(self, model: nn.Module, *, generation: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.model: Any = _checked(model, "model")
        self.generation = checked(model, generation or {})
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._watchers: dict[int, hooks.Watchers] = {}
        self._reader = reading.Reader()
        adapters.check_none_is_lost(model)
        quantized.keep_packing(model)  # the trial and the reference run in evaluation mode

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_routes": {}, "_watchers": {}, "_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fresh = {"_watchers": {}, "_reader": reading.Reader()}
        super().__setstate__({"generation": {}} | state | fresh)  # type: ignore[no-untyped-call]

    def _fit_saved(self, state: dict[str, Any], names: Iterable[str], saver: str) -> tuple[dict[str, Any], set[str]]:
        """What this model takes from a saved state dict, and the keys that this need not have. Every load asks.

        :param names: those of all that the saved model held, even if `state` is only a part of that.
        :param saver: the name of the saved model's class, if it is known.
        """
        if references.NAME in self._modules:  # a subclass's own
            return state, set()
        return {key: value for key, value in state.items() if not references.is_its_key(key)}, set()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any) -> None:
        saved = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        fitted, kept = self._fit_saved(saved, [*saved, *getattr(state, "_metadata", ())], "")
        if metadata.get("assign_to_params_buffers"):  # the reference would share the model's memory
            fitted |= {key: copy.deepcopy(fitted[key]) for key in fitted.keys() - saved.keys()}
        if kept and any(f"model.{name}" in saved for name, _ in self.model.named_parameters()):
            fitted |= {key: value for key, value in self.state_dict(keep_vars=True).items() if key in kept}
        state.update({prefix + key: value for key, value in fitted.items()})
        super()._load_from_state_dict(state, prefix, metadata, *others)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own forward."""
        return self.model(*args, **kwargs)

    def train_step(self, input_ids: torch.Tensor, labels: torch.Tensor, **inputs: Any) -> dict[str, Any]:
        """The `loss`, and as `loss_weight` the number of labels, or in DPO of pairs."""
        fields, factor = self._reader.read({"input_ids": input_ids, "labels": labels, **inputs})
        loss, weight = self._loss(fields, _device_of(input_ids))
        return {"loss": loss if factor is None else loss * factor, "loss_weight": weight}

    def _loss(self, fields: dict[str, Any], device: torch.device) -> tuple[torch.Tensor, int]:
        scores = self._score(self.model, self._batch(fields, device), summed=True)
        count = len(scores.places)
        other_terms = scores.other_terms(self.model)  # without labels too, since other ranks' routers need its share
        return (other_terms if count else 0 * other_terms) - scores.values / max(count, 1), count

    def evaluate_step(
        self, input_ids: torch.Tensor, labels: torch.Tensor | None = None, **inputs: Any
    ) -> dict[str, Any]:
        """Each row's `log_likelihood` and `num_labels`, and the batch's `loss` and `loss_weight`.

        Rows without labels are prompts. For them it returns the `generated` tokens.
        """
        fields = reading.on_host({"input_ids": input_ids, "labels": labels, **inputs})
        batch = self._batch(fields, _device_of(input_ids))
        if labels is None:
            return {"generated": answers(self, batch, inputs.get("stop_tokens"))}
        scores = self._score(self.model, batch)
        sums, counts = scores.by_document()
        count = len(scores.places)
        return {"loss": -sums.sum() / max(count, 1), "loss_weight": count, "log_likelihood": sums, "num_labels": counts}

    def _batch(self, fields: dict[str, Any], device: torch.device) -> Batch:
        known = (arguments_of(self.model) | {"position_ids", "attention_mask"}) - _NOT_PASSED_ON
        inputs = {name: value for name, value in fields.items() if name in known and value is not None}
        batch = Batch.of(fields["input_ids"], fields["labels"], inputs, device)
        _check_vocabulary(self.model, batch)
        return adapters.with_inputs_by_row(self.model, batch, fields)

    def _score(self, model: Any, batch: Batch, *, summed: bool = False) -> Scores:
        fused.use_kernels(model, batch.device)
        # Training has a trial of its own, which all ranks reach together. Evaluation may leave a rank without a batch.
        training = torch.is_grad_enabled()
        if not batch.inputs.keys().isdisjoint(BY_ROW):  # without which the model may not run, so there is no trial
            return runs.score_in_runs(model, batch, self._allowed(Route(adds_loss=training), model), summed=summed)
        config = model.config.get_text_config()
        settings = config._attn_implementation, getattr(config, "output_router_logits", None)
        key = id(model), id(model.get_output_embeddings()), training, model.training, *settings
        if key not in self._routes:
            self._routes[key] = trial.find_route(model, batch.device, training=training)
        return runs.score_in_runs(model, batch, self._allowed(self._routes[key], model), summed=summed)

    def _allowed(self, route: Route, model: Any) -> Route:
        """What is left of a route with the dropout and the hooks that the model has now."""
        modules = modules_of(model)
        if route.shares and any(module.training and _noise_rates(module) for module in modules):
            route = dataclasses.replace(route, shares=False)
        return self._watchers.setdefault(id(model), hooks.Watchers()).allowed(route, model, modules)


class DPO(CausalLM):
    """Trains a causal model on preference pairs, by direct preference optimisation. It switches the dropout off.

    :param reference: a model that is frozen here and kept in evaluation mode. By default it is `model` as it is
        now, or as a later load without a reference leaves it. If that has an adapter, its frozen weights are shared.
    :param beta: the larger, the closer the model stays to the reference.
    """

    _saved_part = "model"  # what `fastnlp-ds export` takes for the model
    _training_part = f"{references.NAME}."  # no export has it, and no model_load_fn replaces it in a resume
    _made_its_reference = False

    def __init__(
        self,
        model: nn.Module,
        reference: nn.Module | None = None,
        beta: float = 0.1,
        *,
        generation: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(model, generation=generation)
        if not 0 < beta < math.inf:
            raise ValueError(f"beta must be a positive number, not {beta!r}.")
        if reference is not None and not set(_checked(reference, "reference").parameters()).isdisjoint(
            model.parameters()
        ):
            raise ValueError("The reference shares weights with the model. Load it anew, or pass reference=None.")
        if reference is None:
            reference = references.copy_of(model)
            self._made_its_reference = True
        self.beta = beta
        self.reference = reference.requires_grad_(False).eval()
        quantized.keep_packing(reference)
        for module in model.modules():
            vars(module).update(dict.fromkeys(_noise_rates(module), 0.0))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.reference is None:  # in an older pickle
            self.reference = references.AdapterCopy(self.model).eval()
            self.reference.is_bare = True

    def train(self, mode: bool = True) -> "DPO":
        super().train(mode)
        self.reference.eval()
        return self

    def _loss(self, fields: dict[str, Any], device: torch.device) -> tuple[torch.Tensor, int]:
        outputs = self._compare(fields, device)
        return outputs["loss"], outputs["loss_weight"]

    def evaluate_step(
        self, input_ids: torch.Tensor, labels: torch.Tensor | None = None, **inputs: Any
    ) -> dict[str, Any]:
        """Each pair's `chosen_reward` and `rejected_reward`, beside what CausalLM returns for the chosen answers."""
        if labels is None:
            return super().evaluate_step(input_ids, **inputs)
        fields = reading.on_host({"input_ids": input_ids, "labels": labels, **inputs})
        return self._compare(fields, _device_of(input_ids))

    def _compare(self, fields: dict[str, Any], device: torch.device) -> dict[str, Any]:
        other = {name.removeprefix("rejected_"): v for name, v in fields.items() if name.startswith("rejected_")}
        if not {"input_ids", "labels"} <= other.keys():
            raise ValueError(
                "DPO needs pairs, and this batch has no rejected_input_ids and rejected_labels. Give ChatDataset "
                "records with 'chosen' and 'rejected', or train on these with CausalLM."
            )
        chosen = self._batch(fields, device)
        rejected = self._batch(other, device)
        if len(chosen) != len(rejected) or chosen.inputs.keys() - {"attention_mask", "position_ids", *BY_ROW}:
            raise ValueError("DPO takes as many rejected rows as chosen ones, and text alone. Use collate_fn=pack.")
        batch = adapters.with_inputs_by_row(self.model, chosen.paired_with(rejected), fields, repeats=2)
        before = self._reference_scores(batch)
        scores = self._score(self.model, batch)
        sums, counts = scores.by_document()
        rewards = self.beta * (sums - before)
        return {
            "loss": scores.other_terms(self.model) - nn.functional.logsigmoid(rewards[::2] - rewards[1::2]).mean(),
            "loss_weight": len(chosen),
            "chosen_reward": rewards[::2],
            "rejected_reward": rewards[1::2],
            "log_likelihood": sums[::2],
            "num_labels": counts[::2],
        }

    def _reference_scores(self, batch: Batch) -> torch.Tensor:
        def run(model: Any) -> torch.Tensor:
            return self._score(model, batch).by_document()[0]

        with torch.no_grad():
            is_part = isinstance(self.reference, references.AdapterCopy)
            return self.reference(self.model, run) if is_part else run(self.reference)

    def _fit_saved(self, state: dict[str, Any], names: Iterable[str], saver: str) -> tuple[dict[str, Any], set[str]]:
        """Weights that were saved without a reference become the reference too, unless that is the user's."""
        if any(map(references.is_its_key, names)):
            return state, set()
        own = {f"{references.NAME}.{key}" for key in self.reference.state_dict(keep_vars=True)}
        is_from_dpo = any(kind.__name__ == saver and issubclass(kind, DPO) for kind in type(self).__mro__)
        if is_from_dpo and isinstance(self.reference, references.AdapterCopy):
            state = state | references.entries_for_bare_model()
        elif is_from_dpo:  # which had another kind of reference
            return state, set()
        elif self._made_its_reference:
            state = state | references.entries_like(self.reference, self.model, state)
        return state, own - state.keys()


def _check_vocabulary(model: Any, batch: Batch) -> None:
    """Raise for a token that the model lacks, at which a card would fail with no cause given."""
    size = getattr(model.config, "vocab_size", None)  # which a model with tokens for images keeps elsewhere
    if size and batch.input_ids.device.type == CPU and (token := batch.input_ids.numpy().max(initial=0)) >= size:
        embedding = model.get_input_embeddings()
        if type(embedding) is nn.Embedding and token >= embedding.num_embeddings:
            raise ValueError(
                f"The batch has token {token}, and the model only {embedding.num_embeddings} tokens. After adding "
                f"tokens, call model.resize_token_embeddings(len(tokenizer))."
            )


def _device_of(input_ids: Any) -> torch.device:
    """What is no tensor is refused as the batch is read."""
    return getattr(input_ids, "device", torch.device(CPU))


def _noise_rates(module: nn.Module) -> list[str]:
    """The names of a module's own rates of dropout and the like that are not zero."""
    if isinstance(module, nn.Dropout):
        return ["p"] if module.p else []
    if float not in map(type, vars(module).values()):  # which is quick, and true of most
        return []
    return [name for name, value in vars(module).items() if type(value) is float and value and _NOISE.search(name)]


def _checked(model: Any, name: str) -> nn.Module:
    if not (isinstance(model, nn.Module) and hasattr(model, "config") and is_causal(model)):
        raise TypeError(
            f"The {name} must be a causal language model, as from AutoModelForCausalLM.from_pretrained, and not a "
            f"{type(model).__name__}."
        )
    return model
