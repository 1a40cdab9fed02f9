package kernel

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
	} {
		image, err := uncompressed(packaged)
		require.NoError(t, err)
		assert.Equal(t, vmlinux, image)
	}
	for _, other := range [][]byte{nil, []byte("text"), bzImage([]byte("BZh91AY&SY")), bzImage(xzipped)[:1100]} {
		_, err := uncompressed(other)
		assert.ErrorContains(t, err, "neither a vmlinux nor")
	}
}

func TestAMissingDriverIsNamed(t *testing.T) {
	src := Source{Kernel: testenv.Kernel(t), Agent: save(t, []byte("agent")), Drivers: []Driver{
		{Module: "ext4", Mark: "EXT4-fs"}, {Module: "virtio_blk", Mark: "virtio_blk\x00"}, {Module: "optional"},
	}}
	cache := t.TempDir()
	made, err := Prepare(src, cache)
	require.NoError(t, err)
	initramfs, err := os.ReadFile(made.Initramfs)
	require.NoError(t, err)
	assert.Regexp(t, `(?s)modules/00.-virtio_ring\x00.*modules/002-virtio_blk\x00`, string(initramfs),
		"after what it needs")

	bare := src
	bare.Kernel, bare.Modules = made.Image, t.TempDir()
	_, err = Prepare(bare, cache)
	assert.ErrorContains(t, err, "kernel lacks virtio_blk, built in")
	bare.Drivers = src.Drivers[:1]
	_, err = Prepare(bare, cache)
	assert.NoError(t, err, "a vmlinux with its drivers built in needs no modules")

	src.Drivers = append(src.Drivers, Driver{Module: "no_such_driver", Mark: "Linux"})
	_, err = Prepare(src, cache)
	assert.ErrorContains(t, err, "kernel lacks no_such_driver")
}
