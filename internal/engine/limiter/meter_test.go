//go:build linux

package limiter

import (
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestALongNameIsOneMapping(t *testing.T) {
	const forged = "0-9000 rw-s 0 00:01 9 /memfd:forged"
	long := "0-1000 r--p 0 08:02 5 /"
	long += strings.Repeat("n", 1<<20-len(long)) + forged + "\n"
	var h sharedObjects
	h.parseMappings(strings.NewReader(long+"1000-3000 rw-s 1000 00:01 7 /memfd:real\n"), unix.Mkdev(0, 1))
	assert.Equal(t, map[uint64]int64{7: 0x3000}, h.mapped)
	assert.EqualValues(t, 2*entryCost, h.kernelBytes)
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestMappingsThatAreTooManyToReadPassAnyLimit(t *testing.T) {
	var h sharedObjects
	h.parseMappings(io.MultiReader(strings.NewReader("0-1000 r--p 0 08:02 5 /"), endless{}), unix.Mkdev(0, 1))
	assert.Greater(t, h.kernelBytes, int64(1<<40))
}

func TestAUserKernelsSharedMemoryCountsOnce(t *testing.T) {
	const size = 64 << 20
	measure := func() int64 { return newUserKernelMeter(os.Getpid()).Measure(0).Workload }
	before := measure()
	fd, err := unix.MemfdCreate("guest", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	require.NoError(t, unix.Fallocate(fd, 0, 0, size))
	assert.InDelta(t, size, measure()-before, size/4, "open")

	pages, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	require.NoError(t, err)
	assert.InDelta(t, size, measure()-before, size/4, "open and mapped")

	require.NoError(t, unix.Close(fd))
	assert.InDelta(t, size, measure()-before, size/4, "mapped")
	require.NoError(t, unix.Munmap(pages))
}
