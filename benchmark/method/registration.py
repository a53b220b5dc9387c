"""`register_method`: from a decorated function or class to a method."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from ..base.errors import InputError, unknown_name
from ..base.names import normalise
from ..base.options import Option, Positive, parameters_of
from ..plugins.fingerprint import REVISIONS
from ..plugins.plugin import Source
from ..plugins.registry import plugin_name
from .about import About
from .augmentation import find_augmentation
from .interface import PLANNING_NAMES, Method
from .registry import METHODS
from .search_space import check_space
from .signatures import Signatures, is_module_class, owns_step

Target = TypeVar("Target", bound=Callable[..., Any])


def register_method(
    name: str,
    *,
    title: str | None = None,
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
    version: str | int | None = None,
    same_scores: tuple[str, str] | None = None,
    loss_weight: float | None = None,
    prepare: Callable[..., Mapping[str, Any]] | None = None,
    trains: bool = True,
    about: About | None = None,
    views: Mapping[str, str | Callable[..., Any]] | None = None,
    pooled: bool = False,
    raw_features: bool = False,
    pixels: bool = False,
    mixable: bool = True,
    **unknown: Any,
) -> Callable[[Target], Target]:
    """Register a loss `f(logits, labels, ...)`, or an `nn.Module` with that `forward` or with a `training_step`.

    Both tensors are [B, C] floats, and a label is 1 (present), -1 (absent) or 0 (unknown). The loss's other arguments
    are the method's hyperparameters, except for the names that the runner fills in, such as `epoch` and `indices`,
    which docs/plugins.md lists. The keywords of `head`, `pooling`, `mixing` and `prepare` are hyperparameters too.

    Args:
        title: the method's name in tables and plots, such as "LL-Ct".
        reduction: "sum" if the loss grows with B·C, or "mean" if it is already an average. Under SGD, a summed loss is
            divided by B·C.
        search: what `--tune` and `--trials` search: for each hyperparameter, a list of values or a range, which is
            `(low, high)` or `(low, high, "log")`.
        dataset_defaults: other default hyperparameters for a dataset family, such as `{"coco": {"tau": 0.25}}`.
        head: a module class that replaces the linear classifier. It maps feature maps [B, D, H, W] to logits, or to a
            dict that holds "logits".
        pooling: a function that turns class maps [B, C, H, W] into logits, in place of their mean.
        bias: whether the classifier has a bias.
        mixing: a function that turns a batch's labels into weights [B, B] that mix its images, and into the labels of
            the mixtures.
        composable: whether `name+other` may train this method's head, pooling or mixing with another loss.
        first_stage: a method to train first on the same mask. Its mean prediction for each class arrives as `prior`.
        revision: raise it to train finished cells again, after a change that the method's code does not show. For a
            method in plbench's own methods/, a revision replaces the fingerprint.
        version: replaces the fingerprint of the method's code, so that its cells train again only when this changes.
        same_scores: the fingerprints before and after an edit that moves no score, as a run prints them. The finished
            cells are then kept, until the next edit.
        loss_weight: the default of a hyperparameter that multiplies the summed loss. In a combination, an averaged loss
            is first multiplied by B·C. The runner then never rescales the loss.
        prepare: a function that runs when the grid is planned. Its dict of arrays and JSON values arrives as
            `prepared`, and is part of the cell's id. Its "note" is shown in captions. Its "teacher", the description of
            a frozen backbone, arrives as `teacher`, and `teacher_features()` gives that backbone's cached mean features
            of the training images. If it has several `crops`, `teacher_features(i)` gives those of crop i.
        trains: False for a method that takes no gradient step. Its network is evaluated once, as it is built or as its
            head's `solve` leaves it.
        about: the method's paper, and how far the implementation is verified.
        views: the method's own augmented views of each image. Each name maps to a registered augmentation, or to such a
            function.
        pooled: whether the head takes the mean feature [B, D], which is far cheaper on cached features.
        raw_features: whether the head takes cached features as the backbone gave them, neither centred nor scaled.
        pixels: whether the head takes the normalised images [B, 3, S, S] in place of features. The recipe's backbone is
            then not run, and the head can build it from `backbone`.
        mixable: False for a loss that makes no sense on mixtures of images.
        unknown: any other keyword is an error, whose message lists the valid ones.
    """
    name = plugin_name(name, "register_method")
    for argument in unknown:
        raise unknown_name("argument of register_method:", argument, register_method.__kwdefaults__ or ())
    if "weak" in (views or {}):
        raise InputError(f'{name}: the view "weak" is the recipe\'s. Give your own another name.')
    augmentations = {view: find_augmentation(name, given) for view, given in (views or {}).items()}
    if reduction not in ("sum", "mean"):
        raise unknown_name(f"reduction of {name}", reduction, ("sum", "mean"))
    if same_scores is not None and not (isinstance(same_scores, tuple | list) and len(same_scores) == 2):
        raise InputError(f"{name}: same_scores takes the two fingerprints that a run prints after an edit.")
    check_space(name, search or {})
    if head and not is_module_class(head):
        raise InputError(f"{name}: a head is a subclass of torch.nn.Module. Give the class, not an instance.")

    def register(target: Target) -> Target:
        signatures = Signatures(name)
        constructor, step = signatures.of_loss(target)
        head_piece, pooling_piece, mixing_piece = map(signatures.of_part, (head, pooling, mixing))
        preparations = (signatures.piece(prepare, PLANNING_NAMES, parameters_of(prepare)),) if prepare else ()
        if loss_weight:
            signatures.options["loss_weight"] = Option(loss_weight, Positive)
        code = target, pooling, head, mixing, prepare, *augmentations.values()
        # An argument at its default stays out, so that adding one to this decorator changes no fingerprint.
        further = [list(augmentations), pooled, raw_features and "raw", not trains and "untrained", pixels and "pixels"]
        arguments = reduction, bias, loss_weight, *filter(None, further)
        pinned = version if trains or version is None else f"{version}, untrained"
        method = Method(
            name=name,
            title=title and str(title),
            target=target,
            source=Source(
                *code, arguments=arguments, has_revision=revision is not None, pinned=pinned, same_scores=same_scores
            ),
            revision=1 if revision is None else revision,
            about=about or About(),
            constructor=constructor,
            step=step,
            head=head_piece,
            pooling=pooling_piece,
            mixing=mixing_piece,
            preparations=preparations,
            options=signatures.options,
            reserved=frozenset(signatures.reserved),
            search=dict(search or {}),
            dataset_defaults={normalise(family): values for family, values in (dataset_defaults or {}).items()},
            reduction=reduction,
            bias=bias,
            weight_option="loss_weight" if loss_weight else None,
            composable=composable,
            trains=trains,
            first_stage=first_stage,
            views=augmentations,
            pooled=bool(pooled),
            raw_features=bool(raw_features or pixels),
            pixels=bool(pixels),
            mixable=mixable,
            owns_step=owns_step(target),
        )
        _refuse_contradictions(method)
        METHODS.add(method)
        if method.source.is_ours and method.revision > 1:
            REVISIONS.setdefault(method.source.module, {})[name] = method.revision
        return target

    return register


def register_group(name: str, methods: Iterable[str]) -> None:
    """Register one name that `--methods` accepts in place of several methods."""
    members = [normalise(member) for member in (methods.split(",") if isinstance(methods, str) else methods)]
    METHODS.add_group(plugin_name(name, "register_group"), members, Source().module)


def _refuse_contradictions(method: Method) -> None:
    """What the decorator says must fit together, and fit what the signatures ask for."""
    name, asks_for = method.name, method.reserved
    if method.head and (method.pooling or not method.bias):
        raise InputError(f"{name}: a head replaces the classifier, so pooling and bias have no effect. Drop them.")
    if method.composable and not (method.head or method.pooling or method.mixing):
        raise InputError(f"{name} has nothing to compose with another loss. Give it a head, pooling or mixing.")
    if method.first_stage and "+" in method.first_stage:
        raise InputError(f"{name}: a first stage is one registered method, not the combination {method.first_stage}.")
    for key in itertools.chain(method.search, *method.dataset_defaults.values()):
        if key not in method.options:
            raise unknown_name(f"hyperparameter of {name}", key, method.options)
    if "prior" in asks_for and method.first_stage is None:
        raise InputError(f'{name}: `prior` is filled in from a first stage. Add first_stage="ai", or rename it.')
    if "head" in asks_for and method.head is None:
        raise InputError(f"{name}: `head` is filled in with the method's own head. Add head=..., or rename it.")
    if method.mixing and "indices" in asks_for and "mixing_weights" not in asks_for:
        raise InputError(f"{name}: a mixed image has no index. Drop `indices`, or take `mixing_weights` too.")
    if (method.pooled or method.raw_features) and not method.head:
        raise InputError(f"{name}: pooled, raw_features and pixels say what a head takes. Add head=..., or drop them.")
    if method.pooled and method.pixels:
        raise InputError(f"{name}: a head takes either pooled features or pixels. Drop one of them.")
    if method.views and "views" not in asks_for:
        raise InputError(f"{name}: its loss does not take its views. Add the argument `views`, with no default.")
    if method.mixing and ("views" in asks_for or method.owns_step):
        raise InputError(f"{name}: a mixing cannot join views or a training_step. Drop one of them.")
    if "mixing_weights" in asks_for and not method.mixing:
        raise InputError(f"{name}: `mixing_weights` come from a mixing. Add mixing=, or rename it.")
