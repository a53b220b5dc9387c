"""`register_method`: from a decorated function or class to a method."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from torch import Tensor, nn

from ..base.errors import InputError, unknown_name
from ..base.names import normalise
from ..base.options import REQUIRED, Option, Positive, options_of, parameters_of
from ..plugins.registry import plugin_name
from ..plugins.source import Source
from .about import About
from .interface import PLANNING_NAMES, SETUP_NAMES, STEP_NAMES, Method, Piece, Target
from .registry import METHODS
from .search_space import check_space


def register_method(
    name: str,
    *,
    reduction: Literal["sum", "mean"] = "sum",
    search: Mapping[str, Any] | None = None,
    dataset_defaults: Mapping[str, Mapping[str, Any]] | None = None,
    head: type[nn.Module] | None = None,
    pooling: Callable[..., Tensor] | None = None,
    bias: bool = True,
    mixing: Callable[..., tuple[Tensor, Tensor]] | None = None,
    composable: bool = False,
    first_stage: str | None = None,
    revision: int | None = None,
    loss_weight: float | None = None,
    prepare: Callable[..., Mapping[str, Any]] | None = None,
    trains: bool = True,
    about: About | None = None,
) -> Callable[[Target], Target]:
    """Register a loss `f(logits, labels, ...)`, or an `nn.Module` with that `forward`.

    Both tensors are [B, C] floats; labels are 1 present, -1 absent, 0 unknown. The other arguments are the method's
    hyperparameters, except for the names that the runner fills in, such as `epoch` and `indices`: docs/plugins.md lists
    them. So are the keywords of `head`, `pooling`, `mixing` and `prepare`.

    Args:
        reduction: "sum" if the loss grows with B·C, "mean" if it is already an average.
        search: the values to tune: a (low, high) or (low, high, "log") range, or a list, for each hyperparameter.
        dataset_defaults: other defaults for a dataset family, such as {"coco": {"tau": 0.25}}.
        head: a module in the classifier's place, from feature maps [B, D, H, W] to logits or a dict that has them.
        pooling: turns class maps [B, C, H, W] into logits, in place of their mean.
        bias: whether the classifier has a bias.
        mixing: turns a batch's labels into weights [B, B] that mix its images, and the labels of the mixtures.
        composable: whether `name+other` may train the head, pooling or mixing with another loss.
        first_stage: a method to train first on the same mask. Its mean prediction for each class arrives as `prior`.
        revision: raise it to run older cells again, after a change that the method's source does not show. For a method
            in plbench's own methods/, giving one replaces the hash of its source.

    The rest are private, for the built-in methods:
        loss_weight: the default of a hyperparameter that multiplies the summed loss, also in a combination, where an
            averaged loss is first multiplied by B·C. The runner then never rescales the loss.
        prepare: runs when the grid is planned, and gives `prepared`: arrays and JSON values that are part of a cell's
            identity. Its "note" is shown in captions. Its "teacher", a frozen backbone's description, is kept apart:
            it arrives as `teacher`, and `teacher_features()` gives its cached mean features of the training images.
        trains: false for a method whose network is scored once, as it is built.
        about: the citation, and how far the method is verified.
    """
    name = plugin_name(name, "register_method")
    if reduction not in ("sum", "mean"):
        raise unknown_name(f"reduction of {name}", reduction, ("sum", "mean"))
    check_space(name, search or {})
    if head and not _is_module_class(head):
        raise InputError(f"{name}: a head is a subclass of torch.nn.Module. Give the class, not an instance.")
    if head and (pooling or not bias):
        raise InputError(f"{name}: a head replaces the classifier, so pooling and bias have no effect. Drop them.")
    if composable and not (head or pooling or mixing):
        raise InputError(f"{name} has nothing to compose with another loss. Give it a head, pooling or mixing.")
    if first_stage and "+" in first_stage:
        raise InputError(f"{name}: a first stage is one registered method, not the combination {first_stage}.")

    def register(target: Target) -> Target:
        if not (_is_module_class(target) or (callable(target) and not isinstance(target, type | nn.Module))):
            raise InputError(f"{name}: a method is a function or a subclass of torch.nn.Module.")
        step = parameters_of(target.forward)[1:] if _is_module_class(target) else parameters_of(target)  # type: ignore[attr-defined]
        if len(step) < 2 or step[1].kind == step[1].KEYWORD_ONLY:
            raise InputError(f"{name}: a method's first two arguments are the logits and the labels.")
        signatures = _Signatures(name)
        constructor = signatures.piece(target, SETUP_NAMES) if _is_module_class(target) else None
        pieces: dict[str, Any] = {
            "constructor": constructor,
            "step": signatures.piece(target, SETUP_NAMES | STEP_NAMES, step[2:]),
            "head": head and signatures.piece(head, SETUP_NAMES),
            "pooling": pooling and signatures.piece(pooling, SETUP_NAMES, parameters_of(pooling)[1:]),
            "mixing": mixing and signatures.piece(mixing, SETUP_NAMES, parameters_of(mixing)[1:]),
            "preparations": (signatures.piece(prepare, PLANNING_NAMES, parameters_of(prepare)),) if prepare else (),
        }
        options = signatures.options | ({"loss_weight": Option(loss_weight, Positive)} if loss_weight else {})
        for key in [*(search or {}), *(key for values in (dataset_defaults or {}).values() for key in values)]:
            if key not in options:
                raise unknown_name(f"hyperparameter of {name}", key, options)
        if "prior" in signatures.reserved and first_stage is None:
            raise InputError(f'{name}: `prior` is filled in from a first stage. Add first_stage="ai", or rename it.')
        if "head" in signatures.reserved and head is None:
            raise InputError(f"{name}: `head` is filled in with the method's own head. Add head=..., or rename it.")
        if mixing and "indices" in signatures.reserved and "mixing_weights" not in signatures.reserved:
            raise InputError(f"{name}: a mixed image has no index. Drop `indices`, or take `mixing_weights` too.")
        if "mixing_weights" in signatures.reserved and not mixing:
            raise InputError(f"{name}: `mixing_weights` come from a mixing. Add mixing=, or rename it.")
        declared = (reduction, bias, loss_weight)
        METHODS.add(
            Method(
                name=name,
                target=target,
                options=options,
                reserved=frozenset(signatures.reserved),
                source=Source(target, pooling, head, mixing, prepare, declared=declared, vetted=revision is not None),
                **pieces,
                reduction=reduction,
                search=dict(search or {}),
                dataset_defaults={normalise(family): values for family, values in (dataset_defaults or {}).items()},
                bias=bias,
                weight_option="loss_weight" if loss_weight else None,
                composable=composable,
                trains=trains,
                first_stage=first_stage,
                revision=1 if revision is None else revision,
                about=about,
            )
        )
        return target

    return register


def _is_module_class(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, nn.Module)


class _Signatures:
    """Sorts the arguments of a method's pieces into hyperparameters and reserved names."""

    def __init__(self, method: str) -> None:
        self.method, self.options, self.reserved = method, dict[str, Option](), set[str]()

    def piece(self, target: Any, provided: Collection[str], parameters: list[inspect.Parameter] | None = None) -> Piece:
        """With no `parameters`, those of a class's constructor."""
        parameters = parameters_of(target.__init__)[1:] if parameters is None else parameters
        names = {parameter.name for parameter in parameters}
        if misplaced := (names & STEP_NAMES).difference(provided):
            raise InputError(
                f"{self.method}: {min(misplaced)} changes at each step. Ask for it in the loss's forward, not in "
                f"{getattr(target, '__name__', 'its other parts')}{'.__init__' * inspect.isclass(target)}."
            )
        if misplaced := (names & SETUP_NAMES).difference(provided):
            raise InputError(f"{self.method}: {min(misplaced)} is not known yet when a grid is planned.")
        own = options_of(parameters, provided)
        # Pieces that name one hyperparameter share its value, and any of them may give the default.
        self.options |= {
            name: option for name, option in own.items() if option.default is not REQUIRED or name not in self.options
        }
        self.reserved |= names.intersection(provided)
        return Piece(target, {name: name for name in sorted(names) if name in own or name in provided})
