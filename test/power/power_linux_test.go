//go:build soak

package power

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

var (
	engines = flag.String("engines", "runc gvisor firecracker", "the engines to test, with spaces between them")
	cuts    = flag.Int("cuts", 20, "how often each engine loses its power")
	seed    = flag.Uint64("seed", 1, "what picks the files and the moments")
)

// The power is cut after so many syncs, and then up to so much later.
const (
	leastSyncs, mostSyncs = 4, 40
	longestDelay          = 200 * time.Millisecond
)

func TestSyncedFilesOutlastPowerCuts(t *testing.T) {
	if configFile := os.Getenv(configVariable); configFile != "" {
		runAsOwner(t, configFile)
		return
	}
	testenv.NeedRoot(t)
	image, layoutDir := writerImage(t)
	test := t.Name()
	for engine := range strings.FieldsSeq(*engines) {
		t.Run(engine, func(t *testing.T) {
			require.Contains(t, providers, engine)
			h := &host{T: t, test: test, shared: layoutDir, disk: newDisk(t), synced: map[string]contents{}}
			random := rand.New(rand.NewPCG(*seed, 0))
			o := ownerConfig{Engine: engine, Image: image, IsFirst: true}
			for n := range *cuts {
				o.Args = []string{"/writer", fmt.Sprint(*seed, ".", n), namedDir, volumeDir}
				h.boot(o, &cut{
					afterSyncs: leastSyncs + random.IntN(mostSyncs-leastSyncs),
					delay:      time.Duration(random.Int64N(int64(longestDelay))),
				})
				t.Logf("cut %d, with %d files synced so far", n+1, len(h.synced))
				o.IsFirst = false
			}
			o.Args = []string{"/writer", "last"}
			h.boot(o, nil)
			t.Logf("all %d files are back after %d cuts", len(h.synced), *cuts)
		})
	}
}

func writerImage(t *testing.T) (ref, layoutDir string) {
	path := filepath.Join(t.TempDir(), "writer")
	require.NoError(t, gobuild.Build(t.Context(), "./testdata/writer", path, false))
	program, err := os.ReadFile(path)
	require.NoError(t, err)
	layer := imagetest.Tar(t,
		imagetest.File("writer", 0o755, string(program)), imagetest.File(namedDir[1:]+"/", 0o755, ""))
	layout := imagetest.NewLayout(t)
	return layout.Tag("latest", layout.Add(imagetest.Image{Layers: [][]byte{layer}})), layout.Dir
}

// newDisk makes a disk for the state directory and the cache, with the options that mkfs gives any host.
func newDisk(t *testing.T) string {
	mkfs, err := disk.Formatter()
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "disk")
	said, err := exec.CommandContext(t.Context(), mkfs, "-q", path, "16G").CombinedOutput()
	require.NoError(t, err, "%s", said)
	return path
}

// contents describe the part of a file that has been synced.
type contents struct {
	size int
	sum  string
}

// A cut says when the power goes.
type cut struct {
	afterSyncs int
	delay      time.Duration
}

// A host is an emulated machine, over all its boots.
type host struct {
	*testing.T
	test string
	// shared is a directory that the host can read.
	shared string
	disk   string
	// synced has each file whose sync the writer has acknowledged.
	synced map[string]contents
}

// boot starts the host, checks the synced files, and records new ones until the power is cut. If when is nil, the
// owner ends by itself.
func (h *host) boot(o ownerConfig, when *cut) {
	cmd := h.command(o)
	var said, stderr strings.Builder
	cmd.Stderr = &stderr
	output, err := cmd.StdoutPipe()
	require.NoError(h, err)
	require.NoError(h, cmd.Start())

	var wrong []string
	found, syncs, isChecked := map[string]contents{}, 0, false
	for lines := bufio.NewReader(output); ; {
		line, err := lines.ReadString('\n')
		if err != nil { // a line that the cut has shortened acknowledges nothing
			require.ErrorIs(h, err, io.EOF)
			break
		}
		var word, path string
		var c contents
		_, _ = fmt.Sscan(line, &word, &path, &c.size, &c.sum) // other lines have fewer fields
		switch word {
		case "has":
			found[path] = c
		case "checked":
			wrong, isChecked = h.compare(found), true
		case "synced":
			h.synced[path] = c
			syncs++
			if syncs == when.afterSyncs {
				time.AfterFunc(when.delay, func() { killQEMU(cmd.Process.Pid) })
			}
		default:
			said.WriteString(line)
		}
	}
	err = cmd.Wait()
	report := said.String() + stderr.String()
	require.Empty(h, wrong, report)
	require.True(h, isChecked, report)
	if when == nil {
		require.NoError(h, err, report)
		return
	}
	require.GreaterOrEqual(h, syncs, when.afterSyncs, report)
	require.Contains(h, stderr.String(), "the emulated host stopped before the command did", report)
}

func (h *host) compare(found map[string]contents) (wrong []string) {
	for path, want := range h.synced {
		if got := found[path]; got != want {
			wrong = append(wrong, fmt.Sprintf("%s was synced as %v, and came back as %v", path, want, got))
		}
	}
	return wrong
}

// command runs this test again, as the owner in the emulated host.
func (h *host) command(o ownerConfig) *exec.Cmd {
	var input strings.Builder
	for path, c := range h.synced {
		fmt.Fprintln(&input, path, c.size)
	}
	o.Input = input.String()
	text, err := json.Marshal(o)
	require.NoError(h, err)
	configFile := filepath.Join(h.shared, "orders.json")
	require.NoError(h, os.WriteFile(configFile, text, 0o644))

	self, err := os.Executable()
	require.NoError(h, err)
	cmd := exec.CommandContext(h.Context(), "../../scripts/in-vm", self, "-test.run=^"+h.test+"$", "-test.timeout=1h")
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // so that it clears up
	// The emulated host sees the directories on PATH.
	cmd.Env = append(os.Environ(), "PATH="+os.Getenv("PATH")+":"+h.shared,
		configVariable+"="+configFile, "IN_VM_DISK="+h.disk, "IN_VM_MEMORY=2G")
	if o.Engine != "firecracker" {
		cmd.Env = append(cmd.Env, "IN_VM_NO_KVM=1")
	}
	return cmd
}

func killQEMU(script int) {
	for _, pid := range testenv.Descendants(script) {
		if strings.HasPrefix(testenv.ReadProc(pid, "comm"), "qemu-system") {
			testenv.Kill(pid)
		}
	}
}
