"""The usual cause of each check's failure, and what to do about it."""

from typing import Literal, NamedTuple

from gradharness.core.names import CheckName
from gradharness.core.results import CALL_KINDS, Kind


class Advice(NamedTuple):
    cause: str
    remedy: str
    in_yaml: str = ""  # what follows the remedy for a case
    in_python: str = ""  # and for a call of `check`

    def way_out(self, kind: Kind) -> str:
        """Return the remedy, in the words of a case file or of the call that was used."""
        if kind == "drop-in":
            return self.remedy
        ending = self.in_python if kind in CALL_KINDS else self.in_yaml
        return f"{self.remedy}; {ending}" if ending else self.remedy


# By check, and "harness" for a finding whose fault is gradharness's own.
ADVICE: dict[CheckName | Literal["harness"], Advice] = {
    "harness": Advice(
        "a fault in gradharness, not in your code; often a framework release that it does not know",
        "upgrade gradharness, or report this with the output of `gradharness doctor`",
    ),
    "error": Advice(
        "the code raised, crashed or ran out of time",
        "mend the line shown",
        "a case that is only slow takes a larger `timeout`",
    ),
    "device": Advice(
        "an array was made without a device, or a rule left its cotangent where the output was",
        "make arrays with `device=device_of(x)` or `zeros_like`; cross with `to_host` and "
        "`to_device`, whose gradients cross back",
    ),
    "shape": Advice(
        "the forward pass broadcast an input, and the rule did not sum over those axes",
        "sum the cotangent over the broadcast axes and reshape it to the input's shape",
    ),
    "dtype": Advice(
        "a constant or a fresh array in the rule has a dtype of its own",
        "make arrays with `dtype=x.dtype`, or cast the cotangent to its input's dtype",
    ),
    "structure": Advice(
        "the rule took a container for an array, or left out an argument or a field",
        "return one cotangent for each argument, in the same containers; None stands for zero",
    ),
    "scalar_index": Advice(
        "a loop, an unpacking or a generic fallback takes the array apart, and each element then "
        "costs a kernel",
        "use slices and whole-array operations",
        "if it is meant, wrap it in `allow_scalar()` or set `allow: {scalar_index: N}`",
        'if it is meant, wrap it in `allow_scalar()` or pass `allow={"scalar_index": N}`',
    ),
    "host_read": Advice(
        "Python needs the value, for a branch, a number or a shape, and must wait for the device",
        "keep the value on the device, with `where` for branches and masks",
        "if it is meant, wrap it in `allow_scalar()` or set `allow: {host_read: N}`",
        'if it is meant, wrap it in `allow_scalar()` or pass `allow={"host_read": N}`',
    ),
    "transfer": Advice(
        "a constant or an index is built on the host and copied on every call",
        "make it on the device",
        "cross on purpose with `to_host` or `to_device`, or set `allow: {transfer: N}`",
        'cross on purpose with `to_host` or `to_device`, or pass `allow={"transfer": N}`',
    ),
    "scaling": Advice(
        "a loop runs over rows or elements, with a kernel launch or more for each",
        "use one operation over the whole axis",
        "if the loop is meant, mark the dim `loop: true`",
        "if the loop is meant, name the dim in `loops=[...]`",
    ),
    "value": Advice(
        "the forward pass differs between backends, or loses precision in the input's dtype",
        "compare the formula with the reference's, and look for cancellation or overflow",
    ),
    "finite": Advice(
        "0 * inf or 0 / 0 in the backward pass, often in the branch that `where` did not take",
        "make the input of the risky operation safe first: `sqrt(where(ok, x, 1))`",
    ),
    "gradient": Advice(
        "a backward rule is not the derivative of its forward pass",
        "mend the rule",
        "if it differs on purpose, define `derivative_of` or `added_loss` in the code, or state "
        "the truth in `expect`; if it solves to some accuracy, give that as `tolerance`",
        "if it differs on purpose, say how with `derivative_of=` or `added_loss=`; if it solves to "
        'some accuracy, give that as `tolerance={"rtol": ...}`',
    ),
    "linearity": Advice(
        "a rule clips its cotangent, flushes small values or casts it to a dtype of less range, "
        "which breaks loss scaling and long chains",
        "keep the rule linear in its cotangent",
        "if it clips on purpose, say so with `skip: {linearity: ...}`",
        'if it clips on purpose, say so with `skip={"linearity": ...}`',
    ),
    "training": Advice(
        "a cached tensor has outlived its graph or its parameters, a rule hands out a buffer that "
        "it uses again, or reads `ctx.saved_tensors` twice",
        "cache only what no parameter affects, outside `inference_mode`; return fresh gradients; "
        "read the saved tensors once",
    ),
    "mutation": Advice(
        "an in-place operation writes to an input or to the cotangent, which others still need",
        "use the out-of-place form, or copy the array first",
        "if it is meant, name the input, or `cotangent`, in `writes: [...]`",
        'if it is meant, name the argument, or "cotangent", in `writes=[...]`',
    ),
    "memory": Advice(
        "a mask is missing or too wide, a buffer from `empty` is not written in full, or programs "
        "share an output",
        "mask each load and store by the tensor's size; allocate with `zeros`; give each program "
        "its own part of the output, or use an atomic",
    ),
    "overflow": Advice(
        "a program id or an index is multiplied by a stride while both are int32",
        "cast first: `tl.program_id(0).to(tl.int64) * stride`",
    ),
    "layout": Advice(
        "a kernel or a view assumes contiguous memory",
        "respect the strides, or make the input and the cotangent contiguous first",
    ),
    "repeatable": Advice(
        "state survives between calls, a rule writes to what it saved, memory is read before it "
        "is written, or threads race",
        "initialise every buffer, keep state in the arguments, and draw from the seeded generator",
    ),
    "sharding": Advice(
        "a collective is missing, doubled or over the wrong group, or a placement is misstated",
        "sum a replicated input's gradient over the ranks once, and state what each rank returns",
    ),
    "forward_mode": Advice(
        "the forward-mode rule is not the derivative of the forward pass",
        "mend the JVP rule, which is written apart from the backward rule",
    ),
    "second_order": Advice(
        "the backward rule uses a value that is detached from the input",
        "compute the rule from the inputs, with differentiable operations",
    ),
    "compiled": Advice(
        "the compiler rewrote an operation, or tracing froze a value that should vary",
        "narrow the case down to the operation that differs, and keep that one eager",
    ),
    "batched": Advice(
        "a rule names an axis by its position, or a batching rule mixes the examples",
        "count axes from the end, or mend the batching rule",
    ),
    "autocast": Advice(
        "a rule mixes a 16-bit cotangent with the float32 tensors that it saved, or a value "
        "leaves the range of float16",
        "cast in the rule, or decorate it with `torch.amp.custom_fwd` and `custom_bwd`; keep "
        "large values in float32",
    ),
    "second_device": Advice(
        'a tensor is made with `.cuda()` or `device="cuda"`, which mean the current device',
        "use `device=x.device`, or enter `torch.cuda.device(x.device)`",
    ),
    "sync": Advice(
        "a read, a blocking copy or `synchronize()` stops the host until the device is idle",
        "make numbers on the device with `full`, and upload with `non_blocking=True`; if it is "
        "meant, use `to_device`, `to_host` or `allow_scalar()`",
    ),
}
