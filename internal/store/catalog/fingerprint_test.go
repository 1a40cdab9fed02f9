package catalog

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

func TestFingerprintsFindWhatTheValuesFind(t *testing.T) {
	secrets := map[string][]string{"TOKEN": {"dummy-token-0001", "dummy-token-0002"}, "PIN": {"4711"}}
	c, err := New(t.TempDir(), Options{})
	require.NoError(t, err)
	sealed, err := c.SealFingerprints(secrets, Fingerprints{})
	require.NoError(t, err)
	prints, err := c.OpenFingerprints(sealed)
	require.NoError(t, err)

	random, forms := rand.New(rand.NewPCG(1, 2)), NewScanner(secrets).forms
	for range 200 {
		data := make([]byte, random.IntN(100))
		text := forms[random.IntN(len(forms))].text
		isWhole := random.IntN(2) == 0
		if !isWhole {
			text = text[:len(text)/2]
		}
		data = slices.Insert(data, random.IntN(len(data)+1), text...)

		byValue, byPrint := NewScanner(secrets), NewScanner(nil).With(prints)
		size := 1 + random.IntN(40)
		for _, scanner := range []*Scanner{byValue, byPrint} {
			w := scanner.Over("/", nil)
			require.NoError(t, w.Entry(provider.Entry{Path: "file"}))
			for part := range slices.Chunk(data, size) {
				require.NoError(t, w.Data(part))
			}
		}
		assert.Equal(t, isWhole, len(byPrint.Findings) > 0, "%q", data)
		assert.Equal(t, len(byValue.Findings), len(byPrint.Findings), "%q", data)
	}
	assert.Equal(t, "a***b***", NewScanner(nil).With(prints).Mask("adummy-token-0002b4711"))

	other, err := New(t.TempDir(), Options{})
	require.NoError(t, err)
	require.NoError(t, other.Init())
	_, err = other.OpenFingerprints(sealed)
	assert.ErrorIs(t, err, ErrWrongKey)
}
