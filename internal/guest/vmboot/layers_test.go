//go:build linux

package vmboot

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
)

func TestTheStubLiesOverTheImageAndUnderASnapshot(t *testing.T) {
	l := &layers{cfg: bootconfig.Config{LayersPerDisk: []int{2, 1}}}
	assert.Equal(t, []string{"/a/stub", "/c/0", "/b/1", "/b/0"}, l.lowersOf(0))
	l.cfg.HasBase = true
	assert.Equal(t, []string{"/c/0", "/a/stub", "/b/1", "/b/0"}, l.lowersOf(0))
	assert.Equal(t, []string{"/a/stub"}, new(layers).lowersOf(0), "a trial boot has no image")
}

func TestEachMountHasASlotAfterTheImagesDisks(t *testing.T) {
	l := &layers{cfg: bootconfig.Config{LayersPerDisk: []int{2, 1}}}
	assert.Equal(t, []int{1, 2}, l.disksOf(0))
	assert.Equal(t, []int{4}, l.disksOf(2))
	assert.Equal(t, "/dev/vde", devicePath(4))
	assert.Equal(t, []string{"/e/0"}, l.lowersOf(2))
}

func TestTheLastSlotIsShared(t *testing.T) {
	l := &layers{cfg: bootconfig.Config{LayersPerDisk: []int{2, 1}, Slots: 3}}
	for n, want := range map[int]string{2: "/dev/vde", 3: "/dev/vdf1", 16: "/dev/vdf14"} {
		assert.Equal(t, want, l.placeOf(l.disksOf(n)[0]).path())
	}
	assert.Equal(t, "/disk29", diskDir(29))
}

// A salvage reads disks that earlier releases wrote, so these names must never change.
func TestTheChangesDiskKeepsItsLayout(t *testing.T) {
	assert.Equal(t, []string{"/a/3", "/a/3.work", "/a/whole"}, []string{upperDir(3), workDir(3), syncedMark})
}
