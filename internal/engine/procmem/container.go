//go:build linux

package procmem

import (
	"cmp"
	"os"
	"slices"
	"time"
)

// surveyTime bounds how long one measure spends on descriptors and mappings. A guest can have millions, and
// must not be able to put off the rest of the measure with them.
const surveyTime = 20 * time.Millisecond

// A Sample is one measure of a sandbox.
type Sample struct {
	// Workload is the bytes that count against the memory limit.
	Workload int64
	// Overhead is the bytes that the engine costs the host beside those.
	Overhead int64
	// Tasks counts processes and threads on the host.
	Tasks int
	// Holders are the processes that may be killed for memory, the largest first. The agent is not among them.
	Holders []Holder
}

// A Holder is one address space.
type Holder struct {
	PIDs []int
	// Bytes is about what its end would free.
	Bytes int64
}

// A Container measures a guest that shares the host's kernel.
type Container struct {
	agent      int
	namespaces *namespaces
	holdings   map[int]*holdings
	// surveyed is the process whose holdings were read last.
	surveyed int

	// extents has the largest that each object in any holdings.mapped was seen to be.
	extents map[uint64]int64
	// unlisted is the last result of estimateUnlisted, and elsewhere the host's shared memory that was not listed then.
	unlisted, elsewhere int64
}

// NewContainer takes the guest's first process, and the paths at which the guest has a tmpfs.
func NewContainer(agent int, tmpfs []string) (*Container, error) {
	namespaces, err := openNamespaces(agent, tmpfs)
	if err != nil {
		return nil, err
	}
	return &Container{agent: agent, namespaces: namespaces, elsewhere: hostSharedMemory()}, nil
}

// Measure returns an exact Sample if threshold is zero. Otherwise it spares the work where it can, and Workload
// is only a bound, which is on the same side of threshold as the exact figure.
func (c *Container) Measure(threshold int64) Sample {
	processes := listProcesses(c.agent)
	spaces := byAddressSpace(processes)
	c.survey(spaces)

	listed, records := c.namespaces.measure()
	open := c.sizesOfOpen()
	for _, bytes := range open {
		listed += bytes
	}
	sample := Sample{Tasks: countTasks(processes)}
	records += int64(sample.Tasks) * taskCost
	for _, h := range c.holdings {
		records += h.records
	}
	var largest process
	for _, space := range spaces {
		records += space[0].pageTables
		largest.private = max(largest.private, space[0].private)
		largest.shared = max(largest.shared, space[0].shared)
	}

	// Resident sizes have a page once for each process that maps it. So their sum is an upper bound, and the
	// largest is a lower one.
	unlisted := c.estimateUnlisted(listed, open)
	total := func(private, shared int64) int64 { return records + private + max(listed+unlisted, shared) }
	most, least := total(sumResident(spaces)), total(largest.private, largest.shared)
	switch {
	case most <= threshold:
		sample.Workload = most
	case least > threshold && threshold > 0:
		sample.Workload = least
	default:
		for _, space := range spaces {
			space[0] = space[0].proportional()
		}
		sample.Workload = total(sumResident(spaces))
	}
	sample.Holders = c.rank(spaces, open)
	return sample
}

func sumResident(spaces [][]process) (private, shared int64) {
	for _, space := range spaces {
		private += space[0].private
		shared += space[0].shared
	}
	return private, shared
}

// survey reads the holdings of as many processes as it has time for, in turn, and keeps what it knew of the others.
func (c *Container) survey(spaces [][]process) {
	processes := slices.Concat(spaces...)
	slices.SortFunc(processes, func(a, b process) int { return cmp.Compare(a.pid, b.pid) })
	next := max(0, slices.IndexFunc(processes, func(p process) bool { return p.pid > c.surveyed }))

	known := c.holdings
	c.holdings = map[int]*holdings{}
	deadline := time.Now().Add(surveyTime)
	for i, p := range slices.Concat(processes[next:], processes[:next]) {
		if i > 0 && time.Now().After(deadline) {
			c.holdings[p.pid] = cmp.Or(known[p.pid], &holdings{})
			continue
		}
		fresh := &holdings{}
		fresh.readDescriptors(p.thread)
		fresh.readMappings(p.thread)
		c.holdings[p.pid], c.surveyed = fresh, p.pid
	}
}

// sizesOfOpen returns the bytes in each file that some process has open, by inode.
func (c *Container) sizesOfOpen() map[uint64]int64 {
	sizes := map[uint64]int64{}
	for _, h := range c.holdings {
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
func (c *Container) estimateUnlisted(listed int64, open map[uint64]int64) int64 {
	known := c.extents
	c.extents = map[uint64]int64{}
	for _, h := range c.holdings {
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

func hostSharedMemory() int64 {
	text, _ := os.ReadFile("/proc/meminfo")
	return size(text, "Shmem")
}

// rank gives each address space but the agent's the memory that it has, and its share of the objects that it keeps.
func (c *Container) rank(spaces [][]process, open map[uint64]int64) []Holder {
	openers, mappers := map[uint64]int64{}, map[uint64]int64{}
	for _, h := range c.holdings {
		for inode := range h.open {
			openers[inode]++
		}
		for inode := range h.mapped {
			mappers[inode]++
		}
	}
	var holders []Holder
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
		held := c.holdings[first.pid]
		for inode := range held.open {
			inOpen += open[inode] / openers[inode]
		}
		for inode := range held.mapped {
			inMapped += min(c.extents[inode], c.unlisted) / mappers[inode]
		}
		shared := max(first.shared, inOpen+min(inMapped, c.unlisted))
		records := first.pageTables + int64(countTasks(space))*taskCost
		for _, pid := range pids {
			records += c.holdings[pid].records
		}
		holders = append(holders, Holder{PIDs: pids, Bytes: first.private + shared + records})
	}
	slices.SortFunc(holders, func(a, b Holder) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return holders
}
