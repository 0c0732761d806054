# Each f runs once on every rank. The reference is the same layer, written for one device.
name: experts_to_local
title: A replicated input that meets sharded experts has a partial gradient
source: https://github.com/pytorch/torchtitan/issues/1805
description: >
  Every rank multiplies the same tokens by other weights, so each gets one term of their gradient.
  `to_local` cannot know that, and by default takes the term for the whole.
tags: [sharded, upstream, torch, fixed]
backends: [torch]
ranks: 2
dims: {tokens: 3, width: 4, hidden: 3}
inputs:
  x: {shape: [tokens, width]}
  up: {shape: [width, ranks * hidden]}
  down: {shape: [ranks * hidden, width]}
placements: {up: shard(1), down: shard(0), output: partial}
code: |
  import torch.distributed as dist
  from torch.distributed.device_mesh import init_device_mesh
  from torch.distributed.tensor import DTensor, Partial, Replicate

  def local(tokens):
      return tokens.to_local(grad_placements=[Partial()])

  def f(x, up, down):
      mesh = init_device_mesh(x.device.type, (dist.get_world_size(),))
      return reference(local(DTensor.from_local(x, mesh, [Replicate()])), up, down)

  def reference(x, up, down):
      return (x @ up).tanh() @ down
fuzz: 24
bugs:
  default_placement:
    caught_by: sharding
    match: its own share, where the sum over the ranks is due
    code: |
      def local(tokens):
          return tokens.to_local()
---
name: norm_shared_by_heads
title: A norm's weight that all heads share is summed over the ranks that hold the heads
source: https://github.com/NVIDIA-NeMo/RL/issues/3716
tags: [sharded, upstream, torch]
backends: [torch]
ranks: 2
dims: {tokens: 2, heads: 4, width: 3}
inputs:
  q: {shape: [tokens, heads, width]}
  weight: {shape: [width]}
placements: {q: shard(1), output: shard(1)}
code: |
  import torch
  import torch.distributed as dist

  def summed(g):
      g = g.clone(memory_format=torch.contiguous_format)
      dist.all_reduce(g)
      return g

  def f(q, weight):
      if weight.requires_grad:
          weight.register_hook(summed)
      return reference(q, weight)

  def reference(q, weight):
      return q * (q.square().mean(-1, keepdim=True) + 0.01).rsqrt() * weight
fuzz: 24
bugs:
  never_summed:
    caught_by: sharding
    match: its own share, where the sum over the ranks is due
    code: f = reference
---
name: context_parallel_loss
title: A loss over a divided sequence is scaled by the number of ranks only if they average
source: https://github.com/NVIDIA/Megatron-LM/issues/673
description: >
  The loss's backward pass is multiplied by the size of the group, to cancel the mean that the
  gradients then go through. Either without the other leaves a factor.
tags: [sharded, upstream, torch]
backends: [torch]
ranks: 2
dims: {tokens: 4, width: 3}
inputs:
  x: {shape: [tokens, width], grad: false}
  w: {shape: [width]}
  count: {size: tokens}
placements: {x: shard(0)}
code: |
  import torch
  import torch.distributed as dist

  def summed(x):
      x = x.clone(memory_format=torch.contiguous_format)
      dist.all_reduce(x)
      return x

  def synchronised(g):
      return summed(g) / dist.get_world_size()

  def scaled(g):
      return g * dist.get_world_size()

  class Total(torch.autograd.Function):
      @staticmethod
      def forward(ctx, loss):
          return summed(loss)

      @staticmethod
      def backward(ctx, g):
          return scaled(g)

  def f(x, w, count):
      if w.requires_grad:
          w.register_hook(synchronised)
      return Total.apply(reference(x, w, count))

  def reference(x, w, count):
      return (x @ w).square().sum() / count
fuzz: 24
bugs:
  scaled_but_not_averaged:
    caught_by: sharding
    match: 2 times the right one
    code: synchronised = summed
  averaged_but_not_scaled:
    caught_by: sharding
    match: 1/2 of the right one
    code: scaled = torch.clone
---
name: gather_for_contrastive_loss
title: The gradient of a gathered batch comes from the losses of all ranks
source: https://github.com/lightly-ai/lightly/pull/1531
tags: [sharded, upstream, torch, fixed]
backends: [torch]
ranks: 2
dims: {batch: 2, width: 3}
inputs:
  z: {shape: [ranks * batch, width]}
placements: {z: shard(0), output: shard(0)}
code: |
  import torch
  import torch.distributed as dist

  def own_rows(g):
      g = g.clone(memory_format=torch.contiguous_format)
      dist.all_reduce(g)
      return g[dist.get_rank()]

  class Gather(torch.autograd.Function):
      @staticmethod
      def forward(ctx, z):
          parts = [z.new_empty(z.shape) for _ in range(dist.get_world_size())]
          dist.all_gather(parts, z.contiguous())
          return torch.stack(parts)

      @staticmethod
      def backward(ctx, g):
          return own_rows(g)

  def f(z):
      return (z @ Gather.apply(z).flatten(0, 1).T).logsumexp(1)

  def reference(z):
      return (z @ z.T).logsumexp(1)
fuzz: 24
bugs:
  own_loss_only:
    caught_by: gradient
    code: |
      def own_rows(g):
          return g[dist.get_rank()]
  chosen_before_the_sum:
    description: Each rank puts another block into the sum, and all get the same result.
    caught_by: gradient
    code: |
      def own_rows(g):
          g = g[dist.get_rank()].clone(memory_format=torch.contiguous_format)
          dist.all_reduce(g)
          return g
---
name: scatter_into_strided_buffer
title: The backward pass of a gather is right for a cotangent of any layout
source: https://github.com/pytorch/pytorch/issues/120386
description: >
  A buffer made like the cotangent has its strides. The collective then fills a contiguous copy,
  and the buffer is returned as it was.
tags: [sharded, upstream, torch, fixed]
backends: [torch]
ranks: 2
dims: {rows: 2, width: 3}
inputs:
  x: {shape: [ranks * rows, width]}
placements: {x: shard(0), output.grad: partial}
code: |
  import torch
  import torch.distributed as dist

  def scattered(parts):
      own = parts[0].new_zeros(parts[0].shape)
      dist.reduce_scatter(own, [part.contiguous() for part in parts])
      return own

  class Gather(torch.autograd.Function):
      @staticmethod
      def forward(ctx, x):
          parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
          dist.all_gather(parts, x.contiguous())
          return tuple(parts)

      @staticmethod
      def backward(ctx, *parts):
          return scattered(parts)

  def f(x):
      return torch.cat([part.T for part in Gather.apply(x)], 1).sin()

  def reference(x):
      return x.T.sin()
fuzz: 24
bugs:
  result_in_a_copy:
    caught_by: gradient
    code: |
      def scattered(parts):
          own = torch.zeros_like(parts[0])
          dist.reduce_scatter(own.contiguous(), [part.contiguous() for part in parts])
          return own
---
name: gather_by_dtensor
title: A tensor that is gathered for the ranks' own losses has a partial gradient
source: https://github.com/pytorch/pytorch/issues/153016
description: The fault cannot be seen while all ranks have the same loss.
tags: [sharded, upstream, torch]
backends: [torch]
ranks: 2
dims: {rows: 2, width: 3}
inputs:
  x: {shape: [ranks * rows, width]}
placements: {x: shard(0), output.grad: partial}
code: |
  import torch.distributed as dist
  from torch.distributed.device_mesh import init_device_mesh
  from torch.distributed.tensor import DTensor, Partial, Shard

  def gathered(x):
      return x.full_tensor(grad_placements=[Partial()])

  def f(x):
      mesh = init_device_mesh(x.device.type, (dist.get_world_size(),))
      return gathered(DTensor.from_local(x.contiguous(), mesh, [Shard(0)])).sin()

  def reference(x):
      return x.sin()
fuzz: 24
bugs:
  replicated_gradient:
    caught_by: gradient
    code: |
      def gathered(x):
          return x.full_tensor()
---
name: norm_counts_replicas_once
title: The norm that clipping uses counts a replicated tensor once
source: https://github.com/ROCm/TransformerEngine/pull/715
tags: [sharded, upstream, torch, fixed]
backends: [torch]
ranks: 2
dims: {n: 5}
inputs:
  sharded: {shape: [n]}
  replicated: {shape: [3], grad: false}
placements: {sharded: shard(0)}
code: |
  import torch
  import torch.distributed as dist

  class Total(torch.autograd.Function):
      @staticmethod
      def forward(ctx, x):
          dist.all_reduce(x := x.clone())
          return x

      @staticmethod
      def backward(ctx, g):
          return g

  def f(sharded, replicated):
      return (Total.apply(sharded.square().sum()) + replicated.square().sum()).sqrt()

  def reference(sharded, replicated):
      return torch.cat([sharded, replicated]).norm()
fuzz: 24
bugs:
  once_for_each_rank:
    caught_by: value
    code: |
      def f(sharded, replicated):
          return Total.apply(sharded.square().sum() + replicated.square().sum()).sqrt()
