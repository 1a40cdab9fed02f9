package kernel

import (
	"bytes"
	"compress/gzip"
	"debug/pe"
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

func save(t *testing.T, data []byte) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, data, 0o644))
	return path
}

func bzImage(payload []byte) []byte {
	image := make([]byte, 1024+16)
	image[0x1f1] = 1
	copy(image[0x202:], "HdrS")
	binary.LittleEndian.PutUint32(image[0x248:], 16)
	binary.LittleEndian.PutUint32(image[0x24c:], uint32(len(payload)))
	return append(append(image, payload...), "the decompressor"...)
}

func zboot(payload []byte) []byte {
	header := binary.LittleEndian.AppendUint32([]byte("MZ\x00\x00zimg"), 64)
	header = binary.LittleEndian.AppendUint32(header, uint32(len(payload)))
	return slices.Concat(header, make([]byte, 64-len(header)), payload, []byte("size, and the decompressor"))
}

// unified returns an EFI program whose one section is a kernel.
func unified(t *testing.T, kernel []byte) []byte {
	image := make([]byte, 128)
	copy(image, "MZ")
	image[0x3c] = 128
	section := pe.SectionHeader32{VirtualSize: uint32(len(kernel)), SizeOfRawData: uint32(len(kernel) + 3), PointerToRawData: 192}
	copy(section.Name[:], ".linux")
	image, err := binary.Append(append(image, "PE\x00\x00"...), binary.LittleEndian, struct {
		pe.FileHeader
		pe.SectionHeader32
	}{pe.FileHeader{Machine: pe.IMAGE_FILE_MACHINE_ARM64, NumberOfSections: 1}, section})
	require.NoError(t, err)
	return slices.Concat(image, kernel, []byte("pad"))
}

func TestTheFirstKernelWithEveryDriverIsChosen(t *testing.T) {
	broken, bare := save(t, []byte("text")), save(t, []byte("\x7fELF EXT4-fs"))
	whole, later := save(t, []byte("\x7fELF EXT4-fs TUN")), save(t, []byte("\x7fELF EXT4-fs TUN"))
	src := Source{Agent: save(t, nil), Drivers: []Driver{
		{Module: "ext4", Mark: "EXT4-fs"}, {Module: "tun", Mark: "TUN", Optional: true},
	}, ContainerDrivers: []Driver{{Module: "veth", Mark: "veth"}}}
	dir := t.TempDir()
	for range 2 { // the second time from the cache
		kernel, made, err := Choose(src, []string{broken, bare, whole, later}, dir)
		require.NoError(t, err)
		assert.Equal(t, whole, kernel)
		_, err = cache.Trim(t.Context(), dir, 1)
		require.NoError(t, err)
		assert.FileExists(t, made.Image, "a kernel that is in use stays")

		kernel, made, err = Choose(src, []string{broken, bare}, dir)
		require.NoError(t, err)
		assert.Equal(t, bare, kernel)
		assert.Equal(t, []string{"tun"}, made.Lacks)
		assert.Equal(t, []string{"veth"}, made.LacksForContainers)
	}
	_, _, err := Choose(src, []string{broken}, dir)
	assert.ErrorContains(t, err, "neither a vmlinux")
}

func TestEveryPackagingGivesTheSameImage(t *testing.T) {
	vmlinux := []byte("\x7fELF" + strings.Repeat("\xe8\x00\x01\x00\x00", 100))
	var gzipped bytes.Buffer
	w := gzip.NewWriter(&gzipped)
	_, _ = w.Write(vmlinux)
	require.NoError(t, w.Close())
	encoder, err := zstd.NewWriter(nil)
	require.NoError(t, err)
	xzipped, err := exec.CommandContext(t.Context(), testenv.Tool(t, "xz"), "-c", "--check=crc32", "--x86", "--lzma2",
		save(t, vmlinux)).Output()
	require.NoError(t, err)

	for _, packaged := range [][]byte{
		vmlinux, gzipped.Bytes(), bzImage(gzipped.Bytes()),
		bzImage(append(encoder.EncodeAll(vmlinux, nil), "size"...)), bzImage(append(xzipped, "size"...)),
		zboot(gzipped.Bytes()), zboot(encoder.EncodeAll(vmlinux, nil)), unified(t, zboot(gzipped.Bytes())),
	} {
		image, err := uncompressed(packaged)
		require.NoError(t, err)
		assert.Equal(t, vmlinux, image)
	}
	for _, other := range [][]byte{nil, []byte("text"), bzImage([]byte("BZh91AY&SY")), bzImage(xzipped)[:1100], zboot(xzipped)[:70]} {
		_, err := uncompressed(other)
		assert.ErrorContains(t, err, "neither a vmlinux nor")
	}
}

func TestAMissingDriverIsNamed(t *testing.T) {
	src := Source{Kernel: testenv.Kernel(t), Agent: save(t, []byte("agent")), Drivers: []Driver{
		{Module: "ext4", Mark: "EXT4-fs"}, {Module: "virtio_blk", Mark: "virtio_blk\x00"}, {Module: "optional"},
	}}
	cacheDir := t.TempDir()
	made, err := Prepare(src, cacheDir)
	require.NoError(t, err)
	initramfs, err := os.ReadFile(made.Initramfs)
	require.NoError(t, err)
	assert.Regexp(t, `(?s)modules/00.-virtio_ring\x00.*modules/002-virtio_blk\x00`, string(initramfs),
		"after what it needs")

	bare := src
	bare.Kernel, bare.Modules = made.Image, t.TempDir()
	_, err = Prepare(bare, cacheDir)
	assert.ErrorContains(t, err, "kernel lacks virtio_blk, built in")
	bare.Drivers = src.Drivers[:1]
	_, err = Prepare(bare, cacheDir)
	assert.NoError(t, err, "a vmlinux with its drivers built in needs no modules")

	src.Drivers = append(src.Drivers, Driver{Module: "no_such_driver", Mark: "Linux"})
	_, err = Prepare(src, cacheDir)
	assert.ErrorContains(t, err, "kernel lacks no_such_driver")
}
