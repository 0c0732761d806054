name: empty_result_on_host
title: A result with no elements is on the input's device too
source: https://github.com/kornia/kornia/issues/2926
description: With no keypoints, an early return made its empty descriptors on the host.
tags: [upstream, wrong-device]
inputs:
  image: {shape: [3, 5]}
  frames: {shape: [0, 3], grad: false}
fuzz: false
code:
  torch: |
    import torch

    def nothing(image):
        return image.new_empty(0, image.shape[-1])

    def f(image, frames):
        return image.tanh(), (frames @ image).tanh() if len(frames) else nothing(image)
bugs:
  no_device:
    caught_by: device
    code:
      torch: |
        def nothing(image):
            return torch.empty(0, image.shape[-1])
---
name: weight_gradient_in_pieces
title: A weight's gradient is summed over chunks in float32
source: https://github.com/linkedin/Liger-Kernel/pull/1391
description: The running sum was kept in bfloat16, and lost more digits with every chunk.
tags: [upstream, wrong-gradient]
inputs:
  x: {shape: [256, 8], dtype: bfloat16}
  w: {shape: [8, 8], dtype: bfloat16}
fuzz: false
code:
  torch: |
    import torch

    def dtype_of_sum(w):
        return torch.promote_types(w.dtype, torch.float32)

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            total = torch.zeros_like(w, dtype=dtype_of_sum(w))
            for rows, cotangents in zip(x.split(2), g.split(2)):
                total += rows.T.to(total.dtype) @ cotangents.to(total.dtype)
            return g @ w.T, total.to(w.dtype)

    f = Product.apply
bugs:
  sum_in_16_bits:
    caught_by: gradient
    match: the error of plain code
    code:
      torch: |
        def dtype_of_sum(w):
            return w.dtype
---
name: saved_tensors_once
title: A rule reads its saved tensors once, as checkpointing requires
source: https://github.com/state-spaces/mamba/pull/1021
description: A second read is harmless, except inside a checkpoint that is not reentrant.
tags: [upstream, error]
inputs:
  x: {shape: [3, 4]}
fuzz: false
code:
  torch: |
    import torch

    def saved(ctx):
        return ctx.saved_tensors

    class Sigmoid(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sigmoid()

        @staticmethod
        def backward(ctx, g):
            y = saved(ctx)[0].sigmoid()
            return g * y * (1 - y)

    f = Sigmoid.apply
bugs:
  counted_first:
    caught_by: training
    code:
      torch: |
        def saved(ctx):
            return ctx.saved_tensors[: len(ctx.saved_tensors)]
---
name: learned_angles
title: A table that depends on a parameter is not cached from step to step
source: https://github.com/lucidrains/rotary-embedding-torch/issues/18
description: The cached angles kept the graph of the first step, so the second backward pass raised.
tags: [upstream, error]
inputs:
  turn: {module: Turn}
  x: {shape: [3, 4]}
fuzz: false
code:
  torch: |
    import torch

    class Turn(torch.nn.Module):
        caches = False

        def __init__(self):
            super().__init__()
            self.rates, self.angles = torch.nn.Parameter(torch.rand(4)), None

        def forward(self, x):
            if self.angles is None or not self.caches:
                self.angles = torch.arange(len(x), device=x.device)[:, None] * self.rates
            return x * self.angles.cos()

    def f(turn, x):
        return turn(x)
bugs:
  cached:
    caught_by: training
    match: second training step
    code:
      torch: Turn.caches = True
---
name: attached_balance_loss
title: A router gets the gradient of the balance loss that is attached to its output
source: https://github.com/NVIDIA-NeMo/Automodel/issues/1408
description: The Function that attaches the loss was called, and its result was dropped.
tags: [upstream, wrong-gradient]
inputs:
  logits: {shape: [6, 3]}
fuzz: false
code:
  torch: |
    import torch

    class Attach(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value, loss: value.clone())
        backward = staticmethod(lambda ctx, g: (g, g.new_ones(())))

    def added_loss(logits):
        return 0.01 * logits.softmax(-1).mean(0).square().sum()

    def f(logits):
        return Attach.apply(logits.softmax(-1), added_loss(logits))
bugs:
  result_dropped:
    caught_by: gradient
    code:
      torch: |
        def f(logits):
            Attach.apply(shares := logits.softmax(-1), added_loss(logits))
            return shares
