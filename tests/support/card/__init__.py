"""A stand-in for a CUDA card on a CPU. It computes real numbers, and mrc-ds and DeepSpeed run unchanged.

Every tensor stays in the host's memory. Its storage is marked as being on the card, and it then reports `cuda`. What a
card would refuse raises here too: tensors of two devices in one operator, a host tensor given to NCCL, and a wait for
the card while a graph is captured. `docs/performance.md` says what this cannot show.

| file | job |
|---|---|
| `state.py` | which card it is, the marks on the storages, and what it has counted |
| `rules.py` | watches every operator, applies CUDA's rules, and hands the marks on |
| `kernels.py` | the operators that a CPU lacks, or computes in another way |
| `graphs.py` | capturing and replaying |
| `runtime.py` | what `Tensor`, `torch.cuda` and `torch.distributed` answer |
| `faults.py` | makes a fast path wrong, slow, crashing or hanging |
| `startup/` | installs the card as Python starts, so that it reaches a launcher, its ranks and their children |

It cannot be taken out of a process again, so a test sends its work to ranks that have it: see `on_card` and `job` in
`tests/support/launching.py`.
"""
