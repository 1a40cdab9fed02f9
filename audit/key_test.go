package audit

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rsa"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A remoteSigner shows only what a KMS would.
type remoteSigner struct {
	public crypto.PublicKey
	sign   func(io.Reader, []byte, crypto.SignerOpts) ([]byte, error)
}

func (s remoteSigner) Public() crypto.PublicKey { return s.public }

func (s remoteSigner) Sign(random io.Reader, digest []byte, opts crypto.SignerOpts) ([]byte, error) {
	return s.sign(random, digest, opts)
}

func TestEachKindOfSigner(t *testing.T) {
	p256, err := ecdsa.GenerateKey(elliptic.P256(), nil)
	require.NoError(t, err)
	modulus, err := rsa.GenerateKey(nil, 2048)
	require.NoError(t, err)
	for _, private := range []crypto.Signer{testKey(3), p256, modulus} {
		f := newFixture(t, Options{Signer: remoteSigner{private.Public(), private.Sign}})
		l := f.create("a")
		f.commands(l, 2)
		require.NoError(t, l.Close("paused"))
		f.commands(f.resumed("a"), 1)
		keys, err := ParseKeys(f.PublicKey())
		require.NoError(t, err)
		assert.NoError(t, verify(f.export("a"), Trust{Keys: keys}), "%T", private)
	}
}

func TestASignerMustWork(t *testing.T) {
	public := testKey(1).Public()
	for complaint, s := range map[string]crypto.Signer{
		"no such key": remoteSigner{public, func(io.Reader, []byte, crypto.SignerOpts) ([]byte, error) {
			return nil, errors.New("no such key")
		}},
		"does not match": remoteSigner{public, testKey(2).Sign},
		"must be":        remoteSigner{},
		"wrong length":   ed25519.PrivateKey{1},
	} {
		_, err := Open(t.TempDir(), Options{Signer: s})
		assert.ErrorContains(t, err, complaint)
	}
	synctest.Test(t, func(t *testing.T) {
		released := make(chan struct{})
		defer close(released)
		_, err := Open(t.TempDir(), Options{Signer: remoteSigner{public, func(
			io.Reader, []byte, crypto.SignerOpts,
		) ([]byte, error) {
			<-released
			return nil, nil
		}}})
		assert.ErrorContains(t, err, "did not answer")
	})
}

func TestASignerThatFailsLaterFailsTheLog(t *testing.T) {
	var isDown atomic.Bool
	f := newFixture(t, Options{Signer: remoteSigner{testKey(1).Public(), func(
		r io.Reader, m []byte, o crypto.SignerOpts,
	) ([]byte, error) {
		if isDown.Load() {
			return nil, errors.New("unavailable")
		}
		return testKey(1).Sign(r, m, o)
	}}})
	l := f.create("a")
	f.commands(l, 1)
	isDown.Store(true)
	_, err := l.Append(command("refused"))
	require.ErrorContains(t, err, "unavailable")
	require.Error(t, l.Close("stopped"))
	isDown.Store(false)
	_, records := f.read("a")
	assert.Equal(t, []Kind{Command, Gap, End}, kinds(records))
}

func TestLocalKey(t *testing.T) {
	path := filepath.Join(t.TempDir(), "keys", "key.pem")
	var keys [8]crypto.Signer
	var racing sync.WaitGroup
	for i := range keys {
		racing.Go(func() {
			var err error
			keys[i], err = LocalKey(path)
			assert.NoError(t, err)
		})
	}
	racing.Wait()
	for _, k := range keys {
		assert.Equal(t, keys[0], k)
	}
	entries, err := os.ReadDir(filepath.Dir(path))
	require.NoError(t, err)
	require.Len(t, entries, 1)
	info, err := entries[0].Info()
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode())

	private, err := os.ReadFile(path)
	require.NoError(t, err)
	_, err = ParseKeys(private)
	require.ErrorContains(t, err, "not a public key")
	require.NoError(t, os.WriteFile(path, private[:20], 0o600))
	_, err = LocalKey(path)
	assert.ErrorContains(t, err, path, "a damaged key is not replaced")
}

func TestKeysAndHeadsAsPeopleSaveThem(t *testing.T) {
	f := newFixture(t, Options{})
	f.commands(f.create("a"), 1)
	head, err := f.Head(t.Context(), "a")
	require.NoError(t, err)
	text, err := json.MarshalIndent(head, "", "  ")
	require.NoError(t, err)
	onWindows := func(text []byte) []byte {
		return append([]byte("\ufeff"), bytes.ReplaceAll(text, []byte("\n"), []byte("\r\n"))...)
	}
	var trust Trust
	otherKey := onWindows(newFixture(t, Options{Signer: testKey(2)}).PublicKey())
	trust.Keys, err = ParseKeys(append(otherKey, onWindows(f.PublicKey())...))
	require.NoError(t, err)
	require.Len(t, trust.Keys, 2)
	trust.Head, err = ParseHead(onWindows(text))
	require.NoError(t, err)
	require.NoError(t, verify(f.export("a"), trust))

	_, err = ParseHead([]byte("{}"))
	require.Error(t, err, "an empty head would check nothing")
	_, err = ParseKeys(nil)
	assert.Error(t, err)
}
