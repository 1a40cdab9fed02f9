// Package kernel turns a Linux kernel, as it is distributed, into the
// uncompressed image and the initramfs that a virtual machine boots.
package kernel

import (
	"bytes"
	"compress/gzip"
	"debug/pe"
	"encoding/binary"
	"errors"
	"io"
	"regexp"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/therootcompany/xz"
)

// maxSize bounds the uncompressed size of a kernel or a module.
const maxSize = 1 << 30

// uncompressed returns the bootable image in data, which is a vmlinux, a bzImage or an arm64 Image, perhaps in an
// EFI program.
func uncompressed(data []byte) ([]byte, error) {
	data, err := decompress(payload(zbootPayload(linuxSection(data))))
	if err != nil {
		return nil, err
	}
	if !hasAt(data, 0, "\x7fELF") && !hasAt(data, 0x38, "ARM\x64") {
		return nil, errors.New("the file is neither a vmlinux nor a vmlinuz compressed with gzip, LZ4, XZ or zstd")
	}
	return data, nil
}

// hasAt reports whether data has the bytes of magic at offset.
func hasAt(data []byte, offset int, magic string) bool {
	return len(data) > offset && bytes.HasPrefix(data[offset:], []byte(magic))
}

// linuxSection returns the kernel in a unified kernel image, and other data as it is.
func linuxSection(data []byte) []byte {
	if !hasAt(data, 0, "MZ") {
		return data
	}
	program, err := pe.NewFile(bytes.NewReader(data))
	if err != nil || program.Section(".linux") == nil {
		return data
	}
	section := program.Section(".linux")
	return part(data, section.Offset, min(section.Size, section.VirtualSize))
}

// zbootPayload returns the compressed kernel in an EFI zboot image, and other data as it is.
func zbootPayload(data []byte) []byte {
	const signature, payloadOffset, payloadLength = 4, 8, 12 // the offsets of fields in the header
	if len(data) < payloadLength+4 || !hasAt(data, 0, "MZ") || !hasAt(data, signature, "zimg") {
		return data
	}
	return part(data, binary.LittleEndian.Uint32(data[payloadOffset:]), binary.LittleEndian.Uint32(data[payloadLength:]))
}

// part returns a range of data, or nil if data ends too soon.
func part(data []byte, offset, length uint32) []byte {
	if uint64(offset)+uint64(length) > uint64(len(data)) {
		return nil
	}
	return data[offset:][:length]
}

// payload returns the compressed kernel in a bzImage, as x86's boot protocol describes, and other data as it is.
func payload(data []byte) []byte {
	const sector = 512
	const ( // the offsets of fields in the setup header
		setupSectors  = 0x1f1
		signature     = 0x202
		payloadOffset = 0x248
		payloadLength = 0x24c
	)
	if len(data) < payloadLength+4 || !hasAt(data, signature, "HdrS") {
		return data
	}
	start := (int(data[setupSectors])+1)*sector + int(binary.LittleEndian.Uint32(data[payloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(data[payloadLength:]))
	if end > len(data) || end < start+4 {
		return data
	}
	if hasAt(data, start, gzipMagic) {
		return data[start:end]
	}
	return data[start : end-4] // the kernel's build appends the size, which only gzip has as part of its format
}

const gzipMagic = "\x1f\x8b"

// decompress undoes gzip, LZ4, XZ or zstd. It returns data in any other format as it is.
func decompress(data []byte) (_ []byte, err error) {
	var r io.Reader = bytes.NewReader(data)
	switch {
	case hasAt(data, 0, gzipMagic):
		r, err = gzip.NewReader(r)
	case hasAt(data, 0, "\x02\x21\x4c\x18"):
		r = lz4.NewReader(r)
	case hasAt(data, 0, "\xfd7zXZ\x00"):
		r, err = xz.NewReader(r, 128<<20)
	case hasAt(data, 0, "\x28\xb5\x2f\xfd"):
		r, err = zstd.NewReader(r, zstd.WithDecoderConcurrency(1))
	default:
		return data, nil
	}
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(r, maxSize))
}

var banner = regexp.MustCompile(`^Linux version (\d[\w.+~-]*) `)

// release returns what `uname -r` will print under a kernel image, or "" if the image does not say.
func release(image []byte) string {
	for {
		i := bytes.Index(image, []byte("Linux version "))
		if i < 0 {
			return ""
		}
		if match := banner.FindSubmatch(image[i:]); match != nil {
			return string(match[1])
		}
		image = image[i+1:]
	}
}
