"""The process groups of the ranks: torch's threaded group, made to validate calls and to wait.

torch computes each collective. Here calls are matched up across ranks, and held to NCCL's rules. A
call works on copies, and its result arrives only on `wait`, as it may on a real device.
"""

import functools
import inspect
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from gradharness.backends.distributed import Deadlock, RanksDisagree, current_log
from gradharness.backends.torch import _private as torch_private
from gradharness.backends.torch import has_gpu
from gradharness.backends.torch.distributed import _private
from gradharness.backends.torch.distributed.threads import (
    Call,
    Threads,
    current_rank,
    each_rank,
    unseen,
    wait_until,
)
from gradharness.backends.torch.hooks import origins
from gradharness.backends.torch.sim import is_simulated
from gradharness.core.errors import Unsupported
from gradharness.core.source_lines import Site
from gradharness.core.trees import Array
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import quiet

T = TypeVar("T")

_STORE_TIMEOUT = timedelta(seconds=2)  # No other rank runs while one waits on the store.
_SUMS = ("all_reduce(sum)", "reduce_scatter(sum)")


class World:
    """Ranks with an initialised process group, which exists only while they run."""

    def __init__(self, count: int) -> None:
        self._threads, self._world = Threads(count), _private.ThreadLocalWorld()
        self._groups: dict[tuple[str, tuple[int, ...]], Group] = {}
        self._groups_made = 0
        self.traffic = _Traffic()
        store, hook = dist.HashStore(), sys.excepthook
        store.set_timeout(_STORE_TIMEOUT)

        def start(rank: int) -> None:
            dist.init_process_group(_private.THREADED, rank=rank, world_size=count, store=store)

        with unseen():
            self.run(start)
        sys.excepthook = hook  # Each rank has wrapped it.

    def run(self, job: Callable[[int], T]) -> list[T]:
        made = self._groups_made

        def to_the_end(rank: int) -> T:
            self._world.group_count = made  # It names groups, and a failed rank may lag behind.
            try:
                result = job(rank)
                self.traffic.finish(rank)
            finally:
                self._groups_made = max(self._groups_made, self._world.group_count)
            return result

        with self._installed():
            try:
                return self._threads.run(to_the_end)
            finally:
                self.traffic = _Traffic()

    @contextmanager
    def _installed(self) -> Iterator[None]:
        plugin = {_private.THREADED.upper(): _private.Plugin(self._group, True)}
        with (
            patched(*_private.WORLD, lambda _: self._world),
            patched(*_private.PLUGINS, lambda plugins: plugins | plugin),
            patched(*_private.NEW_GROUP, _always_threaded),
            patched(*_private.START_COLLECTIVE, lambda _: staticmethod(_Joining)),
            _untimed() if torch.version.cuda and not has_gpu() else nullcontext(),
            # The ranks would share compiled code, in which the rank's number is a constant.
            torch.compiler.set_stance("force_eager") if _private.has_compiler() else nullcontext(),
        ):
            _private.isolate_threads(True)
            try:
                yield
            finally:
                _private.isolate_threads(False)

    def _group(self, options: Any, _: Any) -> "Group":
        """Return one object for all the members, so that code can keep it in a global."""
        members = tuple(options.global_ranks_in_group or range(options.group_size))
        if (key := (options.group_id, members)) not in self._groups:
            self._groups[key] = Group(self, members)
        return self._groups[key]


world_of = functools.cache(World)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=world_of.cache_clear)  # A child has none of the threads.


def _untimed() -> AbstractContextManager[None]:
    """Keep DDP from counting its steps, since it times the first ten with CUDA's driver."""
    return patched(*_private.COUNT_DDP_STEP, lambda _: lambda reducer: None)


def _always_threaded(new_group: Callable[..., Any]) -> Callable[..., Any]:
    """Stand in for gloo and NCCL too, which would wait for the other ranks to connect."""

    def run(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(new_group).bind(*args, **kwargs)
        bound.arguments.update(backend=dist.Backend(_private.THREADED), backend_options=None)
        return new_group(*bound.args, **bound.kwargs)

    return run


class Group(_private.ProcessLocalGroup):  # type: ignore[misc]
    def __init__(self, world: World, members: tuple[int, ...]) -> None:
        self.world, self.members = world, members
        super().__init__(self.rank(), len(members))

    def rank(self) -> int:
        if (rank := current_rank()) not in self.members:
            raise Unsupported(
                f"rank {rank} uses the group of ranks {self.members}. Here the ranks share their "
                "globals: make groups and meshes inside f, and pass them on"
            )
        return self.members.index(rank)

    getRank = rank
    _rank = property(rank, lambda *_: None)

    # torch's versions of these two take only the concatenated form, and NCCL any of that size.
    def all_gather_single(self, output: Array, given: Array, opts: Any = None) -> Any:
        return self.allgather([self._divided(output, given)], [given])

    def reduce_scatter_single(self, output: Array, given: Array, opts: Any) -> Any:
        return self.reduce_scatter([output], [self._divided(given, output)], opts)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def _divided(self, whole: Array, part: Array) -> list[Array]:
        _require_contiguous(whole)
        if whole.numel() != part.numel() * self.size():
            raise ValueError(
                f"a tensor of shape {list(whole.shape)} does not hold one of shape "
                f"{list(part.shape)} for each of {self.size()} ranks"
            )
        with unseen():
            return list(whole.data.view(self.size(), *part.shape))

    def reduce(self, tensors: Sequence[Array], opts: Any) -> Any:
        with unseen():
            kept = tensors if opts.rootRank == self.rank() else [t.clone() for t in tensors]
        return self.allreduce(kept, opts)

    def send(self, tensors: Sequence[Array], peer: int, tag: int) -> Any:
        return self._between(self.rank(), peer, tensors, f"send to rank {self.members[peer]}")

    def recv(self, tensors: Sequence[Array], peer: int, tag: int) -> Any:
        return self._between(peer, self.rank(), tensors, f"recv from rank {self.members[peer]}")

    def _between(self, source: int, target: int, tensors: Sequence[Array], what: str) -> Any:
        """A message is a broadcast between two ranks. Like NCCL, this ignores its tag."""
        pair = self.members[source], self.members[target]
        post = _Post(_private.Broadcast(0), "send", what, tensors, must_be_contiguous=False)
        return self.world.traffic.post((self, pair), pair, post)

    def recv_anysource(self, *_: object) -> Any:
        raise Unsupported("recv needs a source here, as it does on NCCL")

    def _get_backend(self, _device: object) -> "Group":
        """Stand in for the backend, which `batch_isend_irecv` asks whether it batches calls."""
        return self

    def _start_coalescing(self, *_: object) -> None:
        """Do nothing: calls do not block before `wait`, so there is no need to batch them."""

    def _end_coalescing(self, *_: object) -> Any:
        return self.world.traffic.last_of(current_rank())


@dataclass
class _Joining:
    """What torch's group hands a rank's tensors to."""

    collective: Any
    group: Any

    def join(self, _rank: int, data: Any) -> Any:
        name = _private.CALLED[type(self.collective)]
        for key, setting in vars(self.collective).items():
            if key == "op":
                name += f"({getattr(setting, 'op', setting).name.lower()})"
            elif key in ("src", "dst"):
                name += f"(root {setting})"
        post = _Post(self.collective, name, name, data)
        return self.group.world.traffic.post(self.group, self.group.members, post)


def _tensors(data: Any) -> list[Array]:
    return [leaf for leaf in torch_private.tree_leaves(data) if isinstance(leaf, torch.Tensor)]


def _require_contiguous(tensor: Array) -> None:
    """Raise as NCCL does. gloo takes any tensor, and garbles one that has gaps or overlaps."""
    with unseen():
        if tensor.is_cpu:
            tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        other = formats.get(tensor.ndim, torch.contiguous_format)
        if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=other)):
            raise ValueError("Tensors must be contiguous to go into a collective")


class _Post:
    """One rank's side of a collective. `data` is a list of tensors, or (outputs, inputs, ...)."""

    def __init__(
        self, collective: Any, name: str, what: str, data: Any, *, must_be_contiguous: bool = True
    ) -> None:
        self.collective, self.name = collective, name
        self.is_forward = origins.current_phase() is None
        self.outputs = _tensors(data[0] if isinstance(data, tuple) else data)
        self.inputs = _tensors(data[1] if isinstance(data, tuple) else data)
        # NCCL copies the tensors of a list, one for each rank, into a buffer of its own.
        parts = data[:2] if isinstance(data, tuple) else [data]
        for part in parts if must_be_contiguous and name != "all_to_all" else ():
            for tensor in [part] if isinstance(part, torch.Tensor) else part:
                if isinstance(tensor, torch.Tensor):
                    _require_contiguous(tensor)
        with unseen():
            self.data = _copied(data)
            self.finish_work()
            shapes = dict.fromkeys(
                f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}"
                for t in self.inputs or self.outputs
            )
        self.call = Call(f"{what} of {', '.join(shapes)}", origins.responsible()[0])

    def finish_work(self) -> None:
        """Wait for a real GPU: the ranks queue their work on streams that know nothing of ours."""
        if any(t.is_cuda and not is_simulated(t.device) for t in (*self.inputs, *self.outputs)):
            with quiet():
                torch.cuda.synchronize()

    def deliver(self) -> None:
        results = _tensors(self.data[0] if isinstance(self.data, tuple) else self.data)
        with unseen():
            for output, result in zip(self.outputs, results, strict=True):
                if not self.call.what.startswith("send"):
                    output.data.copy_(result)  # Autograd does not see a collective's write.
            self.finish_work()


def _copied(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return type(data)(map(_copied, data))
    return data.data.clone() if isinstance(data, torch.Tensor) else data


@dataclass
class _Meeting:
    members: tuple[int, ...]
    posts: dict[int, _Post] = field(default_factory=dict)
    is_done: bool = False

    def complete(self) -> bool:
        """Compute the collective once every member has called it. Return whether that is done."""
        if not self.is_done and len(self.posts) == len(set(self.members)):
            posts = [self.posts[rank] for rank in self.members]
            kinds = {(p.name, t.dtype) for p in posts for t in (*p.inputs, *p.outputs)}
            if len(kinds) > 1:
                raise Deadlock(*self._described("make different calls"))
            self._log(posts)
            try:
                with _SameSizes():
                    posts[0].collective.work([post.data for post in posts])
            except (_SizesDiffer, IndexError) as error:
                how = "give a collective sizes that do not fit"
                raise RanksDisagree(*self._described(how)) from error
            posts[0].finish_work()
            self.is_done = True
        return self.is_done

    def _described(self, how: str) -> tuple[str, Site | None]:
        calls = {rank: self.posts[rank].call for rank in self.members}
        lines = each_rank({rank: f"calls {call}" for rank, call in calls.items()})
        return f"the ranks {how}\n{lines}", calls[self.members[0]].site

    def _log(self, posts: Sequence[_Post]) -> None:
        log, first = current_log(), posts[0]
        if log is None or not first.is_forward or first.name not in _SUMS or len(posts) == 1:
            return
        ours, *others = (_tensors(p.data[1] if type(p.data) is tuple else p.data) for p in posts)
        alike = all(all(map(torch.equal, ours, theirs)) for theirs in others)
        # Whole numbers, such as counts of tokens, are often equal by chance.
        if alike and any(t.is_floating_point() and t.frac().any() for t in ours):
            log.sums_of_replicas[first.call.site] = len(posts)


class _SizesDiffer(Exception):
    pass


class _SameSizes(TorchFunctionMode):  # type: ignore[misc]
    """Holds torch's threaded collectives to equal sizes, where they would broadcast or reshape."""

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call in (torch.Tensor.copy_, torch.Tensor.add_, torch.stack):
            first, *others = args[0] if call is torch.stack else args
            if any(other.numel() != first.numel() for other in others):
                raise _SizesDiffer
            fitted = [first, *(other.reshape(first.shape) for other in others)]
            args = [fitted] if call is torch.stack else fitted
        return call(*args, **(kwargs or {}))


class _Work(dist.Work):  # type: ignore[misc]
    def __init__(self, traffic: "_Traffic", channel: object, meeting: _Meeting) -> None:
        super().__init__()
        self.traffic, self.channel, self.meeting = traffic, channel, meeting
        self.rank = current_rank()

    def wait(self, timeout: object = None) -> bool:
        """Wait for this call, and for those before it on the same group, as a stream does."""
        pending = self.traffic.pending[self.rank]
        earlier = pending[: pending.index(self) + 1] if self in pending else []
        for work in (work for work in earlier if work.channel == self.channel):
            post = work.meeting.posts[self.rank]
            wait_until(work.meeting.complete, post.call)
            post.deliver()
            pending.remove(work)
        return True

    def is_completed(self) -> bool:
        return self.wait()  # Else a loop that polls would never let another rank run.

    def result(self) -> list[Array]:
        self.wait()
        return self.meeting.posts[self.rank].outputs

    def get_future(self) -> Any:
        return _private.finished_work(self.result()).get_future()


class _Traffic:
    """The calls of one pass. The nth call of each rank on a channel meets the others' nth."""

    def __init__(self) -> None:
        self._meetings: dict[tuple[object, int], _Meeting] = {}
        self._calls: Counter[tuple[object, int]] = Counter()
        self.pending: dict[int, list[_Work]] = defaultdict(list)

    def post(self, channel: object, members: tuple[int, ...], post: _Post) -> _Work:
        rank = current_rank()
        self._calls[channel, rank] += 1
        key = channel, self._calls[channel, rank]
        meeting = self._meetings.setdefault(key, _Meeting(members))
        meeting.posts[rank] = post
        if len(meeting.posts) == len(members):
            del self._meetings[key]
        self.pending[rank].append(work := _Work(self, channel, meeting))
        return work

    def last_of(self, rank: int) -> Any:
        return self.pending[rank][-1] if self.pending[rank] else _private.finished_work([])

    def finish(self, rank: int) -> None:
        for work in list(self.pending[rank]):
            work.wait()
