package audit

import (
	"bytes"
	"crypto/ecdh"
	"crypto/x509"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestALaterLogIsRefusedAndLeftAlone(t *testing.T) {
	for _, later := range []string{`{"sandbox-audit":2,"log":{"id":"a"}}` + "\n\x00\x00", `{"sandbox-audit":2}`} {
		f := newFixture(t, Options{})
		f.overwrite("a", []byte(later))
		f.overwrite("b", nil)
		f.now = func() time.Time { return time.Now().AddDate(1, 0, 0) }
		_, resumeErr := f.Resume(t.Context(), "a")
		deleted, collectErr := f.Collect(t.Context(), nil)
		for _, err := range []error{
			verify([]byte(later), Trust{}), resumeErr, collectErr, f.Export(t.Context(), "a", io.Discard),
		} {
			require.ErrorIs(t, err, errors.ErrUnsupported)
			assert.ErrorContains(t, err, "has version 2, and this release reads up to 1; upgrade")
		}
		assert.Equal(t, []string{"b"}, deleted)
		assert.Equal(t, later, string(f.raw("a")))
	}
}

func TestAKeyOfALaterAlgorithmIsNotTampering(t *testing.T) {
	other, err := ecdh.X25519().GenerateKey(nil)
	require.NoError(t, err)
	der, err := x509.MarshalPKIXPublicKey(other.PublicKey())
	require.NoError(t, err)
	f := newFixture(t, Options{})
	later := openFixture(t, f.dir, Options{})
	later.signer.der = der
	l := later.create("example")
	later.commands(l, 1)
	later.crash(l)
	log := f.raw("example")
	_, err = f.Resume(t.Context(), "example")
	require.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "1.3.101.110")
	assert.Equal(t, log, f.raw("example"))
	assert.ErrorIs(t, verify(bytes.Replace(log, []byte("step"), []byte("stop"), 1), Trust{}), ErrTampered)
}
