package firecracker

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

// A listing has each path of a tree, with a file's contents or else words for what it is.
type listing struct {
	paths map[string]string
	file  *strings.Builder
	last  string
}

func (l *listing) Entry(e provider.Entry) error {
	l.last, l.file = e.Path, new(strings.Builder)
	switch {
	case e.Omitted != nil:
		l.paths[e.Path] = "omitted"
	case e.Removed:
		l.paths[e.Path] = "removed"
	case e.SameAs != "":
		l.paths[e.Path] = "link to " + e.SameAs
	case e.Opaque:
		l.paths[e.Path] = "opaque"
	case !e.Mode.IsDir():
		l.paths[e.Path] = ""
	}
	return nil
}

func (l *listing) Data(p []byte) error {
	l.file.Write(p)
	l.paths[l.last] = l.file.String()
	return nil
}

func (l *listing) Hole(size int64) error { return l.Data(make([]byte, size)) }

func changesOf(t *testing.T, guest *agent.Instance, layer int) map[string]string {
	list := &listing{paths: map[string]string{}}
	require.NoError(t, guest.WalkLayer(t.Context(), layer, list))
	return list.paths
}

func shellConfig(t *testing.T, diskLimit int64, more ...imagetest.Entry) provider.Config {
	busybox, err := os.ReadFile(testenv.Tool(t, "busybox"))
	require.NoError(t, err)
	layer := imagetest.Tar(t, append(more, imagetest.File("bin/sh", 0o755, string(busybox)))...)
	return provider.Config{
		Image:  imagetest.Write(t, imagetest.Image{Layers: [][]byte{layer}}),
		Limits: provider.Limits{Memory: 64 << 20, CPUs: 1, Disk: diskLimit},
	}
}

func (h *host) bootToKeep(t *testing.T, m *machine) *agent.Instance {
	guest := h.bootUnderQEMU(t, m)
	guest.FlushWhile(func() bool { return true })
	return guest
}

func (h *host) salvageUnderQEMU(t *testing.T, workDir string) *agent.Instance {
	limits := provider.Limits{Memory: 64 << 20}
	m, err := h.prepareSalvage(provider.Config{Dirs: provider.Dirs{Work: workDir}, Limits: limits})
	require.NoError(t, err)
	return h.bootUnderQEMU(t, m)
}

func succeed(t *testing.T, guest *agent.Instance, script string) string {
	printed, exit := run(t.Context(), t, guest, "set -e; "+script)
	require.Zero(t, exit.ExitCode, printed)
	return printed
}

func TestAKilledMachineIsSalvagedUnderQEMU(t *testing.T) {
	h, ctx, file := qemuHost(t), t.Context(), imagetest.File
	cfg := shellConfig(t, 16<<20, file("v/", 0o755, ""), file("dir/file", 0o644, "below"),
		file("one", 0o644, "linked"), imagetest.Link("two", "one", 0o644))
	cfg.Dirs.Cache = testenv.TempDir(t)
	m := h.prepare(t, cfg)
	volume := t.TempDir()
	require.NoError(t, os.WriteFile(volume+"/old", []byte("old"), 0o644))
	require.NoError(t, os.Link(volume+"/old", volume+"/twin"))
	mounted, err := m.packer.FromTree(ctx, volume)
	require.NoError(t, err)
	require.NoError(t, m.keepMount(1, mounted))
	m.mounted = []disk.Layers{mounted}

	guest := h.bootToKeep(t, m)
	require.NoError(t, guest.MountLayer(ctx, 1, "/v"))
	require.NoError(t, guest.Files("").Rename(ctx, "/dir", "/moved"))
	assert.Equal(t, "linked+old+", succeed(t, guest, "printf + >>/one; printf + >>/v/old; cat /two /v/twin"))
	wantRoot := map[string]string{"dir": "removed", "moved/file": "below", "one": "linked+", "two": "link to one"}
	wantVolume := map[string]string{"old": "old+", "twin": "link to old"}
	assert.Equal(t, wantRoot, changesOf(t, guest, 0))
	assert.Equal(t, wantVolume, changesOf(t, guest, 1))

	// Nothing syncs this file, and the disk is full. The command goes on, so only its output tells of the write.
	_, output, err := guest.Processes().Start(ctx, provider.Command{Args: []string{"sh", "-c", `printf last >/v/last
		exec 2>&-; cat /dev/zero >/v/big; sync; for i in $(seq 20); do echo >/v/big$i || break; done
		printf LAST 1<>/v/last; echo written; sleep 1000`}})
	require.NoError(t, err)
	event, err := output.Next(ctx)
	require.NoError(t, err)
	require.Equal(t, "written\n", string(event.Data))
	require.NoError(t, guest.Close())

	moved := filepath.Join(testenv.TempDir(t), "moved")
	require.NoError(t, os.Rename(m.workDir(), moved))
	require.NoError(t, os.RemoveAll(cfg.Dirs.Cache))
	remains := h.salvageUnderQEMU(t, moved)
	assert.Equal(t, wantRoot, changesOf(t, remains, 0))
	wantVolume["last"] = "LAST"
	salvaged := changesOf(t, remains, 1)
	for path, want := range wantVolume {
		assert.Equal(t, want, salvaged[path], path)
	}
}

func TestAFullHostDiskGivesNoZerosUnderQEMU(t *testing.T) {
	h, ctx, cfg := qemuHost(t), t.Context(), shellConfig(t, 64<<20)
	// The cache is on another filesystem then, so the work directory has no link to the image's disk.
	cfg.Dirs = provider.Dirs{Work: testenv.TempDir(t), Cache: testenv.TempDir(t)}
	require.NoError(t, unix.Mount("tmpfs", cfg.Dirs.Work, "tmpfs", 0, "size=20m"))
	t.Cleanup(func() { assert.NoError(t, unix.Unmount(cfg.Dirs.Work, unix.MNT_DETACH)) })
	m := h.prepare(t, cfg)
	guest := h.bootToKeep(t, m)
	allocated := func() int64 {
		info, err := os.Stat(m.changes)
		require.NoError(t, err)
		return fileops.Allocated(info)
	}

	const lines = "x=0123456; for i in $(seq 17); do x=$x$x; done; lines() { for i in $(seq $1); do echo $x; done; }; "
	line := strings.Repeat("0123456", 1<<17) + "\n"
	succeed(t, guest, lines+"lines 12 >/freed; lines 1 >/kept")
	succeed(t, guest, "rm /freed")
	require.Greater(t, allocated(), int64(10<<20))
	require.NoError(t, (&trimmer{agent: guest, path: m.changes}).trimIfWorthwhile(ctx))
	assert.Less(t, allocated(), int64(3<<20), "freed space goes back to the host")

	_, output, err := guest.Processes().Start(ctx, provider.Command{Args: []string{"sh", "-c", lines + "lines 30 >/big"}})
	for event := (provider.Event{}); err == nil; event, err = output.Next(ctx) {
		require.Nil(t, event.Exit, "a write that the host refused must not be acknowledged")
	}
	assert.ErrorIs(t, err, provider.ErrDead)
	assert.ErrorContains(t, err, "the host's disk is full or has failed")

	require.NoError(t, unix.Mount("", cfg.Dirs.Work, "", unix.MS_REMOUNT, "size=64m"))
	require.NoError(t, os.RemoveAll(cfg.Dirs.Cache))
	salvaged := changesOf(t, h.salvageUnderQEMU(t, cfg.Dirs.Work), 0)
	assert.True(t, salvaged["kept"] == line, "what was acknowledged is whole")
	assert.True(t, strings.HasPrefix(strings.Repeat(line, 30), salvaged["big"]), "the rest may be short, but not wrong")
}

func TestADiskOfTheFirstReleaseIsSalvagedUnderQEMU(t *testing.T) {
	h, contents, work := qemuHost(t), t.TempDir(), t.TempDir()
	require.NoError(t, os.MkdirAll(contents+"/0/dir", 0o755))
	require.NoError(t, os.WriteFile(contents+"/0/dir/file", []byte("changed"), 0o644))
	require.NoError(t, unix.Setxattr(contents+"/0/dir", "user.overlay.opaque", []byte("y"), 0))
	require.NoError(t, os.WriteFile(contents+"/whole", nil, 0o600))
	mkfs, err := disk.Formatter()
	require.NoError(t, err)
	format := exec.CommandContext(t.Context(), mkfs, "-O", "^has_journal", "-d", contents, work+"/disk", "8M")
	said, err := format.CombinedOutput()
	require.NoError(t, err, "%s", said)

	salvaged := changesOf(t, h.salvageUnderQEMU(t, work), 0)
	assert.Equal(t, map[string]string{"dir": "opaque", "dir/file": "changed"}, salvaged)
}

func TestMemoryOfTheFirstReleaseFindsItsDisks(t *testing.T) {
	h, cfg := qemuHost(t), shellConfig(t, 16<<20)
	cfg.Dirs.Cache = testenv.TempDir(t)
	first := h.prepare(t, cfg)
	have, err := h.currentNeeds(first)
	require.NoError(t, err)
	oldName := filepath.Join(filepath.Dir(first.layers[0].Path), "1-ba7816bf8f01cfea414140de5dae2223")
	require.NoError(t, os.Rename(first.layers[0].Path, oldName))
	state, err := os.ReadFile("testdata/v1/hardware.json")
	require.NoError(t, err)

	cfg.Resume = &provider.Resume{Needs: have, State: state, WriteDisk: func(_ context.Context, path string) error {
		return os.WriteFile(path, nil, 0o600)
	}}
	resumed := h.prepare(t, cfg)
	assert.Equal(t, []disk.Layers{{Path: oldName}}, resumed.layers)
	assert.NoFileExists(t, filepath.Join(resumed.workDir(), inventoryFile), "its disk has no journal to replay")
	savedAgain, err := json.Marshal(resumed.hardware)
	require.NoError(t, err)
	assert.JSONEq(t, string(state), string(savedAgain))
}

func TestOnlyExtentsWithinTheDiskArePunched(t *testing.T) {
	const block = 4096
	file, err := os.Create(filepath.Join(t.TempDir(), "disk"))
	require.NoError(t, err)
	defer file.Close()
	data := strings.Repeat("x", block)
	_, err = file.WriteString(data + data + data)
	require.NoError(t, err)

	punch(file, 3*block, []wire.Extent{
		{Offset: -block, Length: 2 * block}, {Offset: 2 * block, Length: 1<<63 - 1}, {Offset: block, Length: -1},
		{Offset: block, Length: block},
	})
	left, err := os.ReadFile(file.Name())
	require.NoError(t, err)
	assert.Equal(t, data+string(make([]byte, block))+data, string(left))
}
