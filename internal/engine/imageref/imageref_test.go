package imageref

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOurFormsComeBeforeARegistrys(t *testing.T) {
	for text, want := range map[string]Kind{
		"host":                 Host,
		"host:latest":          Registry,
		"oci:5000/app":         Layout,
		"oci.test:5000/app":    Registry,
		"host.test/app:1.wasm": WasmFile,
		"host.test/app:1.wasm@sha256:" + strings.Repeat("0", 64): Registry,
	} {
		ref, err := Parse(text)
		require.NoError(t, err)
		assert.Equal(t, want, ref.Kind, text)
	}
}
