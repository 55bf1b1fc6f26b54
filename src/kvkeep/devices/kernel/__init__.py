"""The copy kernel: one launch moves any number of chunks between a GPU's pages and the host.

direct    pages  <--kernel, a few programs-->  pinned memory
staged    pages  <--kernel-->  staging on the GPU  <--DMA-->  any host memory
"""
