package limitview

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

const hostMemInfo = "MemTotal:        8388608 kB\nMemFree:         4000000 kB\nSwapTotal:           999 kB\n" +
	"Shmem:               123 kB\nHugePages_Total:       0\nHugepagesize:       2048 kB\n"

func TestMemInfoShowsTheLimitAndNothingOfTheHost(t *testing.T) {
	s := state{kernelMemInfo: hostMemInfo, limits: provider.Limits{Memory: 256 << 20}, usage: Usage{5 << 20, 1 << 20}}
	assert.Equal(t, "MemTotal:         262144 kB\nMemFree:          256000 kB\nSwapTotal:             0 kB\n"+
		"Shmem:              1024 kB\nHugePages_Total:       0\nHugepagesize:       2048 kB\n", s.memInfo())

	s.usage.Private = 1 << 40
	assert.Contains(t, s.memInfo(), "MemFree:               0 kB")
	for _, limit := range []int64{0, 1 << 40} {
		s.limits.Memory = limit
		assert.Contains(t, s.memInfo(), "MemTotal:        8388608 kB")
	}
}

func TestOnlyTheWorkloadsProcessorsAreListed(t *testing.T) {
	s := state{cpus: []int{1}, kernelCPUInfo: "processor\t: 0\nflags\t: a\n\nprocessor\t: 1\nflags\t: b\n\nHardware\t: c\n"}
	assert.Equal(t, "processor\t: 1\nflags\t: b\n\nHardware\t: c\n", s.cpuInfo())
	assert.Equal(t, "0-2,5,7-8", cpuList([]int{0, 1, 2, 5, 7, 8}))
}

func TestAFileThatIsOpenSeesANewLimit(t *testing.T) {
	dir := t.TempDir()
	view, err := Create(dir, provider.Limits{Memory: 1 << 30, CPUs: 1.5}, []int{0, 1})
	require.NoError(t, err)
	read := func(name string) string {
		text, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		return string(text)
	}
	assert.Equal(t, "150000 100000\n", read("cgroup/cpu.max"))
	assert.Equal(t, "1073741824\n", read("cgroup/memory/memory.limit_in_bytes"))
	require.NoError(t, os.Link(filepath.Join(dir, "cgroup/memory.max"), filepath.Join(dir, "held")))

	require.NoError(t, view.SetLimits(provider.Limits{Memory: 64 << 20}, []int{1}))
	assert.Equal(t, "67108864\n", read("held"))
	assert.Equal(t, "-1\n", read("cgroup/cpu/cpu.cfs_quota_us"))
	assert.Equal(t, "1\n", read("online"))
}
