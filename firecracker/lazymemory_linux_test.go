package firecracker_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// The guests of these tests keep 16 MiB of random bytes in their memory.
const (
	makeBallast = "dd if=/dev/urandom of=/dev/shm/ballast bs=1M count=16; " + sumBallast
	sumBallast  = "md5sum /dev/shm/ballast"
)

func (f fixture) output(sb sandbox.Sandbox, script string) string {
	f.Helper()
	output, err := f.shell(sb, script)
	require.NoError(f, err)
	return output
}

// kibibytes returns a field of a process's smaps_rollup.
func (f fixture) kibibytes(pid int, field string) int {
	match := regexp.MustCompile(`(?m)^` + field + `:\s+(\d+)`).FindStringSubmatch(testenv.ReadProc(pid, "smaps_rollup"))
	require.NotNil(f, match)
	n, err := strconv.Atoi(match[1])
	require.NoError(f, err)
	return n
}

func TestSealedMemoryIsLoadedOnDemand(t *testing.T) {
	spy := firecracker.NewSpy()
	f := openWith(t, testenv.TempDir(t), spy)
	sb := f.createFrom(sandbox.Spec{Name: "lazy", Persistence: sandbox.Memory, Limits: small})
	want := f.output(sb, makeBallast)
	require.NoError(t, sb.Pause(t.Context()))

	sb, err := f.Resume(t.Context(), "lazy", sandbox.Spec{})
	require.NoError(t, err)
	pager, pid := spy.Pager(), f.monitor()
	require.NotNil(t, pager)
	atResume := pager.Demanded()
	assert.Equal(t, "alive\n", f.output(sb, "echo alive"))
	const total = 178 << 20 / 4096
	t.Logf("of %d pages, %d were demanded by the resume, and %d by the first answer", total, atResume, pager.Demanded())
	assert.Less(t, atResume, int64(total/4))
	images, _ := filepath.Glob("/dev/shm/*/image")
	assert.Empty(t, images, "no plain image is written")
	assert.NoFileExists(t, fmt.Sprintf("/proc/%d/root/machine", pid))

	smaller := sb.Info().Limits
	smaller.Memory = 32 << 20
	require.NoError(t, sb.Resize(t.Context(), smaller))
	<-pager.Done()
	require.NoError(t, pager.Err())
	assert.NotRegexp(t, `VmFlags:.* um`, testenv.ReadProc(pid, "smaps"), "the memory is ordinary again")
	held := f.kibibytes(pid, "Anonymous")
	usage, err := sb.Usage(t.Context())
	require.NoError(t, err)
	t.Logf("the monitor holds %d KiB, and its cgroup %d", held, usage.Memory>>10)
	assert.Greater(t, usage.Memory>>10, int64(held)*9/10, "the pages are charged to the sandbox")
	assert.Equal(t, want, f.output(sb, sumBallast))

	// A guest that is to outlive its owner has all of its memory first.
	require.NoError(t, sb.Pause(t.Context()))
	sb, err = f.Resume(t.Context(), "lazy", sandbox.Spec{Outlive: time.Hour})
	require.NoError(t, err)
	pid = f.monitor()
	require.NoError(t, sb.Detach(t.Context()))
	sb, err = f.Resume(t.Context(), "lazy", sandbox.Spec{})
	require.NoError(t, err)
	assert.Equal(t, pid, f.monitor())
	assert.Equal(t, want, f.output(sb, sumBallast))
	require.NoError(t, sb.Close())
}

func TestForksShareTheirPages(t *testing.T) {
	f := open(t, firecracker.Options{})
	sb := f.create(small)
	want := f.output(sb, makeBallast)
	forks, err := sb.Fork(t.Context(), 2, sandbox.ForkOptions{Memory: true})
	require.NoError(t, err)
	require.NoError(t, sb.Close())
	for _, fork := range forks {
		assert.Equal(t, want, f.output(fork, sumBallast))
	}
	for _, pid := range testenv.Descendants(os.Getpid()) {
		if strings.HasPrefix(testenv.ReadProc(pid, "comm"), "firecracker") {
			shared := f.kibibytes(pid, "Shared_Clean") + f.kibibytes(pid, "Shared_Dirty")
			t.Logf("a fork shares %d KiB of its %d", shared, f.kibibytes(pid, "Rss"))
			assert.Greater(t, shared, 16<<10)
		}
	}
}
