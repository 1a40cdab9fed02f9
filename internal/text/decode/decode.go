// Package decode turns the bytes of a file that a person saved into text.
package decode

import (
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Text returns data as UTF-8, without a byte order mark. Data that has no mark is returned unchanged.
func Text(data []byte) string {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // the decoders replace what is malformed
	return string(text)
}
