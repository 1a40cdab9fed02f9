package firecracker

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

// The values in this file are in the memory snapshots of the first release, so they must never change.

// testdata/v1 is what the first release wrote, and must never be regenerated.
func TestStoredHardwareIsRead(t *testing.T) {
	text, err := os.ReadFile("testdata/v1/hardware.json")
	require.NoError(t, err)
	var stored hardware
	require.NoError(t, json.Unmarshal(text, &stored))
	assert.Equal(t, hardware{
		VCPUs: 2, MemoryMiB: 178, Built: provider.Limits{Memory: 64 << 20, CPUs: 1.5, Processes: 32, Disk: 16 << 20},
		Throttle: throttle{BytesPerSecond: 5, OpsPerSecond: 7},
	}, stored)
}

func TestNeedsKeepTheirNames(t *testing.T) {
	image := filepath.Join(t.TempDir(), "disk")
	require.NoError(t, os.WriteFile(image, append(make([]byte, 1128), "0123456789abcdef"...), 0o600))
	disks := []disk.Layers{{Path: image}}
	have, err := new(host).currentNeeds(&machine{layers: disks, mounted: disks})
	require.NoError(t, err)
	assert.Equal(t, "30313233343536373839616263646566", have["cached disk 1"])
	assert.Regexp(t, `^\d+\.\d+$`, have["kernel"])

	onAnotherModel := maps.Clone(have)
	onAnotherModel["CPU model"] += "0"
	assert.ErrorIs(t, needs.Check(onAnotherModel, have), provider.ErrIncompatible)

	for name := range needs.OfHost("") {
		delete(have, name)
	}
	assert.Equal(t, []string{"CPU model", "cached disk 0", "cached disk 1", "kernel"}, slices.Sorted(maps.Keys(have)))
}

func TestACPUModelIsNamed(t *testing.T) {
	const x86 = "processor\t: 0\nvendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\n" +
		"model name\t: Dummy\nstepping\t: 2\n\n"
	assert.Equal(t, "AuthenticAMD 25 1", cpuModel(x86+x86))
	assert.Equal(t, "0x41 0xd40",
		cpuModel("processor\t: 0\nCPU implementer\t: 0x41\nCPU variant\t: 0x1\nCPU part\t: 0xd40\n"))
}

func TestDisksKeepTheirOrderAndNames(t *testing.T) {
	var drives []string
	for _, drive := range (&machine{layers: make([]disk.Layers, 2)}).drives() {
		drives = append(drives, *drive.DriveID+"="+*drive.PathOnHost)
	}
	assert.Equal(t, []string{
		"changes=changes", "layers0=layers0", "layers1=layers1",
		"mount1=empty", "mount2=empty", "mount3=empty", "mount4=empty", "mount5=empty", "mount6=empty", "mount7=empty",
		"mount8=empty",
	}, drives)

	m := &machine{layers: make([]disk.Layers, 1), mounted: []disk.Layers{{Path: "/first"}, {Path: "/second"}}}
	m.changes = filepath.Join(t.TempDir(), "disk")
	require.NoError(t, os.WriteFile(m.changes, nil, 0o600))
	h := &host{Options: Options{WithoutJailer: true}}
	plan, err := h.plan(provider.Config{Dirs: provider.Dirs{Work: t.TempDir()}}, m)
	require.NoError(t, err)
	assert.Subset(t, slices.Collect(maps.Keys(plan.Jail.ReadOnly)), []string{"empty", "layers0"})
	assert.Contains(t, plan.Jail.Writable, "changes")
	require.Len(t, plan.Shown, 2)
	assert.Equal(t, filepath.Join(plan.Jail.Dir, "shown/2")+"=/second",
		filepath.Join(plan.ShowAt, plan.Shown[1].Name)+"="+plan.Shown[1].Path)
}

func TestAnEarlierReleasesMountsHaveTheSlotsThatLayersLeave(t *testing.T) {
	for disks, room := range map[int]int{1: 8, 6: 8, 7: 7, 13: 1} {
		m := &machine{layers: make([]disk.Layers, disks)}
		assert.NoError(t, m.checkRoomFor(room))
		assert.ErrorIs(t, m.checkRoomFor(room+1), provider.ErrLimit)
		m.setSlots(room)
		assert.NoError(t, m.checkRoomFor(16))
	}
}

func TestGrowthFitsTheDiskLimitAndTheInterrupts(t *testing.T) {
	for _, c := range []struct {
		disks, slots       int
		diskMiB, regionMiB int64
	}{{1, 8, 500, 256}, {6, 7, 500, 256}, {12, 1, 500, 256}, {13, 1, 500, 0}, {6, 8, 200, 0}} {
		cfg := provider.Config{Limits: provider.Limits{Memory: 64 << 20, Disk: c.diskMiB << 20}}
		m, err := newMachine(cfg, make([]disk.Layers, c.disks), "")
		require.NoError(t, err)
		require.NoError(t, m.reserveGrowth())
		assert.Equal(t, c.regionMiB, m.RegionMiB)
		assert.Equal(t, c.slots, m.boot.Slots)
		assert.LessOrEqual(t, m.imageSize(), m.diskSize)
		_, err = m.pluggedMiBFor(1 << 30)
		assert.ErrorIs(t, err, errors.ErrUnsupported)
	}
}

func TestASharedSlotHasADiskInEachPart(t *testing.T) {
	dir := t.TempDir()
	m := &machine{layers: make([]disk.Layers, 13), changes: filepath.Join(dir, "disk")}
	share := func(contents ...string) (parts []string) {
		var mounted []disk.Layers
		for _, text := range contents {
			mounted = append(mounted, disk.Layers{Path: filepath.Join(dir, text)})
			require.NoError(t, os.WriteFile(filepath.Join(dir, text), []byte(text), 0o600))
		}
		require.NoError(t, m.shareSlot(t.Context(), mounted))
		file, err := os.Open(m.slotFiles(mounted)[0])
		require.NoError(t, err)
		defer file.Close()
		for part := range int64(len(contents)) {
			start := make([]byte, 16)
			n, _ := file.ReadAt(start, part*bootconfig.PartSize)
			parts = append(parts, strings.TrimRight(string(start[:n]), "\x00"))
		}
		return parts
	}
	assert.Equal(t, []string{"a"}, share("a"))
	assert.NoFileExists(t, filepath.Join(dir, sharedSlotFile), "one disk needs no copy")
	assert.Equal(t, []string{"a", "failed"}, share("a", "failed"))
	assert.Equal(t, []string{"a", "b"}, share("a", "b"))
	assert.Equal(t, []string{"a", "b", "c", "d"}, share("a", "b", "c", "d"))
}

func TestTheAgentIsFoundOnItsPort(t *testing.T) {
	dir := testenv.TempDir(t)
	listener, err := net.Listen("unix", filepath.Join(dir, "vsock.sock"))
	require.NoError(t, err)
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			request, _ := bufio.NewReader(conn).ReadString('\n')
			_, _ = io.WriteString(conn, "OK 1\n"+request)
		}
	}()
	conn, err := dialAgent(t.Context(), filepath.Join(dir, vsockSocket))
	require.NoError(t, err)
	defer conn.Close()
	request, err := io.ReadAll(conn)
	require.NoError(t, err)
	assert.Equal(t, "CONNECT 1024\n", string(request))
}
