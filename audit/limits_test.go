package audit

import (
	"bytes"
	"crypto"
	"fmt"
	"io"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

func TestAValueThatIsHiddenAgainOutlastsRotatingOnes(t *testing.T) {
	h := hidden{}.with("dummy-kept").with("dummy-dropped")
	for i := range maxHidden {
		h = h.with(fmt.Sprint("dummy-rotating-", i)).with("dummy-kept")
	}
	assert.Len(t, h, maxHidden)
	assert.Equal(t, "[secret] dummy-dropped", maskSpans("dummy-kept dummy-dropped", h.find("dummy-kept dummy-dropped")))
}

func TestWhatAReaderListsIsBounded(t *testing.T) {
	f := newFixture(t, Options{})
	bundleOf := func(id string, n int, record func(text string) Record) io.Reader {
		records := make([]Record, n)
		for i := range records {
			records[i] = record(fmt.Sprintf("h%d.test", i))
		}
		f.append(f.create(id), records...)
		return bytes.NewReader(f.export(id))
	}
	traced := func(text string) Record { return Record{Run: Run{Tracing: Tracing{Detail: text}}} }
	_, err := Verify(bundleOf("a", maxDistinct+1, traced), Trust{})
	require.ErrorIs(t, err, provider.ErrLimit)
	assert.ErrorContains(t, err, "more than 256")
	_, err = Allowlist(bundleOf("b", maxHosts+1, func(host string) Record { return connection(host, Allowed) }), Trust{})
	require.ErrorIs(t, err, provider.ErrLimit)
	assert.ErrorContains(t, err, "more than 10000 hosts")
}

type silentSigner struct {
	crypto.Signer
	released chan struct{}
}

func (s silentSigner) Sign(io.Reader, []byte, crypto.SignerOpts) ([]byte, error) {
	<-s.released
	return nil, io.ErrClosedPipe
}

func TestASilentSignerIsGivenUpOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		signer := silentSigner{testKey(1), make(chan struct{})}
		defer close(signer.released)
		_, err := Open(t.TempDir(), Options{Signer: signer})
		assert.ErrorContains(t, err, "did not answer within 30s")
	})
}
