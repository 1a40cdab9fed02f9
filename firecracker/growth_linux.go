package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/sys/unix"
)

// A machine grows through a virtio-mem device, which has a region of addresses that the guest plugs memory into when it
// is asked to. The machine shrinks through its balloon, so it keeps what it has plugged.

const (
	hotplugPath = "/hotplug/memory"
	// The monitor plugs blocks, and opens the region to the guest a section at a time. These are its defaults.
	blockMiB   = 2
	sectionMiB = 128
)

// growth is the part of [hardware] that describes the virtio-mem device. It is zero for a machine without one.
type growth struct {
	RegionMiB  int64 `json:"regionMiB,omitzero"`
	PluggedMiB int64 `json:"pluggedMiB,omitzero"`
	// OpenedMiB is how much of the region the guest has ever been able to use. The rest holds nothing.
	OpenedMiB int64 `json:"openedMiB,omitzero"`
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

// hostMiB returns the size of the host's memory.
func hostMiB() (int64, error) {
	var host unix.Sysinfo_t
	err := unix.Sysinfo(&host)
	return int64(host.Totalram) * int64(host.Unit) >> 20, err
}

// reserveGrowth gives a machine that has not booted a region to grow into, if it has a use and an interrupt for one.
func (m *machine) reserveGrowth() error {
	most, err := hostMiB()
	if err != nil {
		return err
	}
	// A snapshot's file spans the region. A larger one would need a limit on the size of files under which a monitor
	// that was taken over could grow its disk.
	most = min(most, m.diskSize>>20)
	region := (most - m.MemoryMiB) / sectionMiB * sectionMiB
	slots := min(m.slots(), maxDisks-1-len(m.layers))
	if m.limits.Memory > 0 && region > 0 && slots > 0 {
		m.RegionMiB = region
		m.setSlots(slots)
	}
	return nil
}

// pluggedMiBFor returns how much of the region a machine needs whose workload may hold limit bytes.
func (m *machine) pluggedMiBFor(limit int64) (int64, error) {
	needed := roundUp(guestMiB(limit)-m.MemoryMiB, blockMiB)
	switch {
	case m.RegionMiB == 0:
		return 0, fmt.Errorf("%w: this microVM cannot outgrow the %d MiB that it booted with; create it large, and shrink it",
			errors.ErrUnsupported, m.Built.Memory>>20)
	case needed > m.RegionMiB:
		return 0, fmt.Errorf("%w: with its kernel, this microVM cannot outgrow %d MiB, which its disk limit or the "+
			"host's memory allowed; create it large, and shrink it", errors.ErrUnsupported, m.MemoryMiB+m.RegionMiB)
	}
	return needed, nil
}

// addRegion gives a machine that has not booted its virtio-mem device, if it is to have one.
func (a api) addRegion(ctx context.Context, mebibytes int64) error {
	if mebibytes == 0 {
		return nil
	}
	return wrapRefusal("memory to grow into", a.put(ctx, hotplugPath, map[string]any{"total_size_mib": mebibytes}))
}

// plug asks the guest to have that much memory plugged, and waits for that. It gives up on a guest that makes no
// progress for stallTimeout.
func (a api) plug(ctx context.Context, mebibytes int64, stallTimeout time.Duration) error {
	const what = "a change to the plugged memory"
	request := map[string]any{"requested_size_mib": mebibytes}
	if err := a.call(ctx, http.MethodPatch, hotplugPath, request, nil); err != nil {
		return wrapRefusal(what, err)
	}
	var leastGap int64
	for deadline := (time.Time{}); ; time.Sleep(pollInterval) {
		var status struct {
			PluggedMiB int64 `json:"plugged_size_mib"`
		}
		if err := a.call(ctx, http.MethodGet, hotplugPath, nil, &status); err != nil {
			return wrapRefusal(what, err)
		}
		switch gap := max(mebibytes-status.PluggedMiB, status.PluggedMiB-mebibytes); {
		case gap == 0:
			return nil
		case deadline.IsZero() || gap < leastGap:
			leastGap, deadline = gap, time.Now().Add(stallTimeout)
		case time.Now().After(deadline):
			return fmt.Errorf("the guest has plugged %d MiB of memory, and not %d", status.PluggedMiB, mebibytes)
		}
	}
}
