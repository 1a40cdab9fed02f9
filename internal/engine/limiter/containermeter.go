//go:build linux

package limiter

import (
	"cmp"
	"os"
	"slices"
	"time"
)

// maxScanTime bounds how long one measure spends on descriptors and mappings. A guest can have millions, and
// must not be able to put off the rest of the measure with them.
const maxScanTime = 20 * time.Millisecond

// A sample is one measurement of a sandbox.
type sample struct {
	// Workload is the bytes that count against the memory limit.
	Workload int64
	// Overhead is the bytes that the engine costs the host beside those.
	Overhead int64
	// Tasks counts processes and threads on the host.
	Tasks int
	// Candidates are the processes that may be killed for memory, the largest first. The agent is not among them.
	Candidates []addressSpaceUse
}

// An addressSpaceUse is the memory of one address space, and the processes that share it.
type addressSpaceUse struct {
	PIDs []int
	// Bytes is about what killing those processes would free.
	Bytes int64
}

// A containerMeter measures a guest that shares the host's kernel.
type containerMeter struct {
	agent      int
	namespaces *namespaces
	// objects has the shared memory that each process keeps alive, by the process's id.
	objects map[int]*sharedObjects
	// lastScanned is the process whose shared objects were read last.
	lastScanned int

	// extents has the largest that each object in any sharedObjects.mapped was seen to be.
	extents map[uint64]int64
	// unlisted is the last result of estimateUnlisted, and elsewhere the host's shared memory that was not listed then.
	unlisted, elsewhere int64
}

// newContainerMeter returns a meter for the guest whose first process is agent. tmpfs lists the paths at which the
// guest has a tmpfs.
func newContainerMeter(agent int, tmpfs []string) (*containerMeter, error) {
	namespaces, err := openNamespaces(agent, tmpfs)
	if err != nil {
		return nil, err
	}
	return &containerMeter{agent: agent, namespaces: namespaces, elsewhere: hostSharedMemory()}, nil
}

// Measure returns an exact sample if threshold is zero. Otherwise it spares work where it can, and Workload is only a
// bound, which is on the same side of threshold as the exact figure.
func (c *containerMeter) Measure(threshold int64) sample {
	processes := listProcesses(c.agent)
	spaces := byAddressSpace(processes)
	c.scanObjects(spaces)

	listed, kernelBytes := c.namespaces.measure()
	open := c.sizesOfOpen()
	for _, bytes := range open {
		listed += bytes
	}
	result := sample{Tasks: countTasks(processes)}
	kernelBytes += int64(result.Tasks) * taskCost
	for _, h := range c.objects {
		kernelBytes += h.kernelBytes
	}
	var largest process
	for _, space := range spaces {
		kernelBytes += space[0].pageTables
		largest.private = max(largest.private, space[0].private)
		largest.shared = max(largest.shared, space[0].shared)
	}

	// Resident sizes have a page once for each process that maps it. So their sum is an upper bound, and the
	// largest is a lower one.
	unlisted := c.estimateUnlisted(listed, open)
	total := func(private, shared int64) int64 { return kernelBytes + private + max(listed+unlisted, shared) }
	most := total(sumResident(spaces))
	least := total(largest.private, largest.shared)
	switch {
	case most <= threshold:
		result.Workload = most
	case least > threshold && threshold > 0:
		result.Workload = least
	default:
		for _, space := range spaces {
			space[0] = space[0].proportional()
		}
		result.Workload = total(sumResident(spaces))
	}
	result.Candidates = c.rankCandidates(spaces, open)
	return result
}

// sumResident adds up the memory of the address spaces, each counted once.
func sumResident(spaces [][]process) (private, shared int64) {
	for _, space := range spaces {
		private += space[0].private
		shared += space[0].shared
	}
	return private, shared
}

// scanObjects reads the shared objects of as many processes as maxScanTime allows, and keeps what it knew of the
// others. Each call begins where the last one stopped.
func (c *containerMeter) scanObjects(spaces [][]process) {
	processes := slices.Concat(spaces...)
	slices.SortFunc(processes, func(a, b process) int { return cmp.Compare(a.pid, b.pid) })
	next := max(0, slices.IndexFunc(processes, func(p process) bool { return p.pid > c.lastScanned }))

	known := c.objects
	c.objects = map[int]*sharedObjects{}
	deadline := time.Now().Add(maxScanTime)
	for i, p := range slices.Concat(processes[next:], processes[:next]) {
		if i > 0 && time.Now().After(deadline) {
			c.objects[p.pid] = cmp.Or(known[p.pid], &sharedObjects{})
			continue
		}
		fresh := &sharedObjects{}
		fresh.readDescriptors(p.thread)
		fresh.readMappings(p.thread)
		c.objects[p.pid] = fresh
		c.lastScanned = p.pid
	}
}

// sizesOfOpen returns the bytes in each file that some process has open, by inode.
func (c *containerMeter) sizesOfOpen() map[uint64]int64 {
	sizes := map[uint64]int64{}
	for _, h := range c.objects {
		for inode, path := range h.open {
			if _, isKnown := sizes[inode]; isKnown {
				continue
			}
			if bytes, isOpen := sizeOfOpen(inode, path); isOpen {
				sizes[inode] = bytes
			}
		}
	}
	return sizes
}

// estimateUnlisted returns the bytes in objects that are mapped and not open. Linux tells only root how many
// pages those have, and a guest can fill one and keep none of it resident. So they are taken to grow and shrink
// with the part of the host's shared memory that is not listed, up to their size.
func (c *containerMeter) estimateUnlisted(listed int64, open map[uint64]int64) int64 {
	known := c.extents
	c.extents = map[uint64]int64{}
	for _, h := range c.objects {
		for inode, extent := range h.mapped {
			if _, isOpen := open[inode]; !isOpen {
				// Unmapping a part of an object frees none of it.
				c.extents[inode] = max(c.extents[inode], known[inode], extent)
			}
		}
	}
	var capacity int64
	for _, extent := range c.extents {
		capacity += extent
	}
	elsewhere := hostSharedMemory() - listed
	c.unlisted = min(max(c.unlisted+elsewhere-c.elsewhere, 0), capacity)
	c.elsewhere = elsewhere
	return c.unlisted
}

// hostSharedMemory returns the bytes of shared memory on the whole host.
func hostSharedMemory() int64 {
	text, _ := os.ReadFile("/proc/meminfo")
	return size(text, "Shmem")
}

// rankCandidates returns each address space but the agent's, the largest first. Each is charged its own memory, and
// its share of the objects that it keeps alive.
func (c *containerMeter) rankCandidates(spaces [][]process, open map[uint64]int64) []addressSpaceUse {
	openers, mappers := map[uint64]int64{}, map[uint64]int64{}
	for _, h := range c.objects {
		for inode := range h.open {
			openers[inode]++
		}
		for inode := range h.mapped {
			mappers[inode]++
		}
	}
	var candidates []addressSpaceUse
	for _, space := range spaces {
		var pids []int
		for _, p := range space {
			pids = append(pids, p.pid)
		}
		if slices.Contains(pids, c.agent) {
			continue
		}
		var inOpen, inMapped int64
		first := space[0]
		held := c.objects[first.pid]
		for inode := range held.open {
			inOpen += open[inode] / openers[inode]
		}
		for inode := range held.mapped {
			inMapped += min(c.extents[inode], c.unlisted) / mappers[inode]
		}
		shared := max(first.shared, inOpen+min(inMapped, c.unlisted))
		kernelBytes := first.pageTables + int64(countTasks(space))*taskCost
		for _, pid := range pids {
			kernelBytes += c.objects[pid].kernelBytes
		}
		candidates = append(candidates, addressSpaceUse{PIDs: pids, Bytes: first.private + shared + kernelBytes})
	}
	slices.SortFunc(candidates, func(a, b addressSpaceUse) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return candidates
}
