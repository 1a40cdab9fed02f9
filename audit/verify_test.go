package audit

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// randomBundle has batches of several sizes, and two runs.
func randomBundle(t *testing.T, random *rand.Rand, id string) []byte {
	f := newFixture(t, Options{})
	for l, run := f.create(id), 0; ; l, run = f.resumed(id), run+1 {
		for range 1 + random.IntN(3) {
			batch := make([]Record, 1+random.IntN(3))
			for i := range batch {
				batch[i] = command("echo", fmt.Sprint(random.Uint64()))
			}
			f.append(l, batch...)
		}
		require.NoError(t, l.Close("closed"))
		if run == 1 {
			return f.export(id)
		}
	}
}

func TestAnyChangeToABundleFails(t *testing.T) {
	for seed := range uint64(2) {
		random := rand.New(rand.NewPCG(seed, 7))
		bundle, twin, stranger := randomBundle(t, random, "a"), randomBundle(t, random, "a"), randomBundle(t, random, "b")
		lines := linesOf(bundle)
		require.NoError(t, verify(bundle, trusting(testKey(1))))
		// Without a trusted key, so that the chain alone must catch it.
		fails := func(what string, parts ...[]byte) {
			changed := bytes.Join(parts, nil)
			if !bytes.Equal(changed, bundle) && !bytes.Equal(changed, twin) && !bytes.Equal(changed, stranger) {
				require.Error(t, verify(changed, Trust{}), "seed %d: %s", seed, what)
			}
		}
		for i := range bundle {
			fails(fmt.Sprint("byte ", i, " changed"), bundle[:i], []byte{bundle[i] ^ 1<<random.IntN(8)}, bundle[i+1:])
			fails(fmt.Sprint("byte ", i, " dropped"), bundle[:i], bundle[i+1:])
			fails(fmt.Sprint("a space after byte ", i), bundle[:i+1], []byte(" "), bundle[i+1:])
			require.ErrorIs(t, verify(bundle[:i], Trust{}), ErrTruncated, "seed %d: cut at %d", seed, i)
		}
		for i := range lines {
			fails(fmt.Sprint("line ", i, " doubled"), slices.Insert(slices.Clone(lines), i, lines[i])...)
			for j := i + 1; j <= len(lines); j++ {
				fails(fmt.Sprint("lines ", i, " to ", j, " dropped"), slices.Concat(lines[:i], lines[j:])...)
				fails(fmt.Sprint("lines ", i, " to ", j, " rotated"),
					slices.Concat(lines[:i], lines[i+1:j], lines[i:i+1], lines[j:])...)
			}
			for _, other := range [][][]byte{linesOf(twin), linesOf(stranger)} {
				for j := range other {
					fails(fmt.Sprint("line ", i, " replaced by another log's ", j),
						slices.Concat(lines[:i], other[j:j+1], lines[i+1:])...)
					fails(fmt.Sprint("spliced at ", i, " and ", j), slices.Concat(lines[:i], other[j:])...)
				}
			}
		}
	}
}

// Whoever lacks the key can mend every hash, and still not the signatures.
func TestARewrittenChainFails(t *testing.T) {
	bundle := randomBundle(t, rand.New(rand.NewPCG(1, 1)), "a")
	var forged []byte
	at := startOf("a")
	for _, line := range linesOf(bytes.Replace(bundle, []byte("echo"), []byte("evil"), 1)) {
		if tag := tagOf(line); tag == sealTag || tag == lastTag {
			head, _ := parseSeal(line, tag)
			head.Hash = fmt.Sprintf("%x", at.hash)
			line = head.line(tag)
		}
		at.advance(line)
		forged = append(forged, line...)
	}
	err := verify(forged, Trust{})
	require.ErrorIs(t, err, ErrTampered)
	assert.ErrorContains(t, err, "signature")
	assert.ErrorIs(t, verify(forged[:len(forged)-1], Trust{}), ErrTampered,
		"it must not pass for a bundle that is merely cut short")
}

func TestTrust(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	f.commands(l, 2)
	require.NoError(t, l.Close("paused"))

	report, err := Verify(bytes.NewReader(f.export("a")), Trust{})
	require.NoError(t, err)
	assert.False(t, report.Trusted)
	assert.Contains(t, report.String(), "no trusted key was given")
	require.ErrorIs(t, verify(f.export("a"), trusting(testKey(2))), ErrUntrusted)

	rotated := openFixture(t, f.dir, Options{Signer: testKey(2)})
	rotated.commands(rotated.resumed("a"), 1)
	bundle := rotated.export("a")
	require.ErrorIs(t, verify(bundle, trusting(testKey(1))), ErrUntrusted)
	require.ErrorIs(t, verify(bundle, trusting(testKey(2))), ErrUntrusted,
		"a trusted key does not vouch for what came before it")
	report, err = Verify(bytes.NewReader(bundle), trusting(testKey(1), testKey(2)))
	require.NoError(t, err)
	assert.True(t, report.Trusted)
	assert.Len(t, report.Keys, 2)
	assert.ErrorIs(t, f.Export(t.Context(), "a", new(bytes.Buffer)), ErrInUse,
		"the old key cannot end a running log of the new one")
}

func TestAKeptHeadCatchesALogThatWasCut(t *testing.T) {
	f := newFixture(t, Options{})
	l := f.create("a")
	f.commands(l, 2)
	short := f.raw("a")
	f.commands(l, 2)
	trust := trusting(testKey(1))
	var err error
	trust.Head, err = f.Head(t.Context(), "a")
	require.NoError(t, err)
	require.NoError(t, l.Close("closed"))
	require.NoError(t, verify(f.export("a"), trust))

	f.overwrite("a", short[:len(short)-1])
	require.NoError(t, verify(f.export("a"), trusting(testKey(1))), "by itself it looks like a crash")
	require.ErrorIs(t, verify(f.export("a"), trust), ErrTruncated)
	f.commands(f.resumed("a"), 5)
	require.ErrorIs(t, verify(f.export("a"), trust), ErrTampered)

	f.commands(f.create("b"), 9)
	assert.ErrorContains(t, verify(f.export("b"), trust), `the head is of log "a"`)
}

func TestWhatIsNoBundleIsNamed(t *testing.T) {
	bundle := string(randomBundle(t, rand.New(rand.NewPCG(1, 1)), "a"))
	for text, complaint := range map[string]string{
		"PK\x03\x04":                             "not the start of an audit bundle",
		"{}\n":                                   "not the start of an audit bundle",
		"\ufeff" + bundle:                        "copy a bundle as a binary file",
		strings.ReplaceAll(bundle, "\n", "\r\n"): "copy a bundle as a binary file",
		bundle + bundle:                          "follows the end",
		strings.Repeat("x", maxLine+1):           "is longer than",
	} {
		assert.ErrorContains(t, verify([]byte(text), Trust{}), complaint)
	}
}
