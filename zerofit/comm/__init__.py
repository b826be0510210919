"""All traffic between ranks. transports/ moves tensors, and ordering/ decides when.

- The **world** is all ranks of the job. The **mesh** arranges them along named axes, and a **group** is the ranks that
  differ only along some of those.
- A **link** is the gloo connections on the host. It carries small messages, and tensors where there is no GPU.
- A **rendezvous** is a named point that all ranks must reach, such as the optimizer step.
"""
