# Gives internal types and fields the names that the baseline has for them. A compiled kernel
# depends on their offsets and sizes, and not on their names, so a renaming leaves the baseline alone.
/^layout mori_/b
s/\bDeviceOpRing\b/ErrandList/
s/\bDeviceOp\b/Errand/
s/\bRingProgress\b/ChannelCounters/
s/\bWaker\b/Doorbell/
s/ late_device_ops$/ errand_bell/
/^layout ChannelControl:/s/ waker$/ doorbell/
/^layout Doorbell:/s/ wakes$/ rings/
/^layout ErrandList:/s/ ops$/ errands/
/^layout Network:/s/ rings$/ channels/
/^layout Topology:/s/ peers_per_node$/ laps/
