"""The layers that have other libraries' interfaces, built on mori's own package.

`io`, `ops` and `shmem` implement the public modules of those names, which imitate AMD's MORI.
`tensors` also serves the `deep_ep` package. mori's own modules import nothing from here.
"""
