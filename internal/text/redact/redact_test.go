package redact

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// pieces reads as the chunks that it is made of.
type pieces [][]byte

func (p *pieces) Read(buf []byte) (int, error) {
	if len(*p) == 0 {
		return 0, io.EOF
	}
	n := copy(buf, (*p)[0])
	(*p)[0] = (*p)[0][n:]
	if len((*p)[0]) == 0 {
		*p = (*p)[1:]
	}
	return n, nil
}

func split(random *rand.Rand, data []byte) *pieces {
	var p pieces
	for len(data) > 0 {
		n := min(len(data), 1+random.IntN(1<<random.IntN(10)))
		p, data = append(p, data[:n]), data[n:]
	}
	return &p
}

// The second overlaps itself, and the third the first.
var secrets = []string{"dummy-secret-1", "abababababab", "secret-1-and-more"}

func sample(random *rand.Rand) []byte {
	parts := append([]string{"\n", "\r", "ab", "dummy-sec", "-and-more", strings.Repeat("x", 300)}, secrets...)
	var text []byte
	for range random.IntN(30) {
		text = append(text, parts[random.IntN(len(parts))]...)
	}
	return text
}

// reference masks by trying each secret at each place.
func reference(text []byte) string {
	masked := bytes.Clone(text)
	for i := range text {
		for _, secret := range secrets {
			if bytes.HasPrefix(text[i:], []byte(secret)) {
				copy(masked[i:], strings.Repeat("*", len(secret)))
			}
		}
	}
	return string(masked)
}

func readAll(t *testing.T, r io.Reader) []byte {
	data, err := io.ReadAll(r)
	require.NoError(t, err)
	return data
}

func seeds(test func(*rand.Rand)) {
	for seed := range uint64(1000) {
		test(rand.New(rand.NewPCG(seed, 0)))
	}
}

func TestChunksMakeNoDifference(t *testing.T) {
	seeds(func(random *rand.Rand) {
		text := sample(random)
		require.Equal(t, reference(text), string(readAll(t, New(secrets...).Reader(split(random, text), Lines))))
	})
}

func TestWhatIsHeldBackSaysNothingOfTheSecret(t *testing.T) {
	sizes := func(set Set, p pieces) (released []int) {
		w := window{Set: set}
		for _, piece := range p {
			out, _ := w.pushLines(nil, piece)
			released = append(released, len(out))
		}
		return released
	}
	seeds(func(random *rand.Rand) {
		p := *split(random, sample(random))
		require.Equal(t, sizes(New("quite another value"), p), sizes(New(secrets...), p))
	})
}

func TestWatchStopsBeforeTheText(t *testing.T) {
	stop := errors.New("stop")
	seeds(func(random *rand.Rand) {
		text := sample(random)
		passed, err := io.ReadAll(New(secrets...).Watch(split(random, text), Lines, func(string) error { return stop }))
		require.True(t, bytes.HasPrefix(text, passed))
		if first := strings.IndexByte(reference(text), mask); first < 0 {
			require.NoError(t, err)
			require.Len(t, passed, len(text))
		} else {
			require.ErrorIs(t, err, stop)
			require.LessOrEqual(t, len(passed), first)
		}
	})
}

func envelope(message string) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
}

func frame(first byte, payload string) []byte {
	return append(appendFrameHeader(nil, first, uint64(len(payload))), payload...)
}

func TestALineOrMessageIsNotHeldButAPartIs(t *testing.T) {
	set, broken := New(secrets...), errors.New("the stream stalls here")
	then := func(data []byte) io.Reader { return io.MultiReader(bytes.NewReader(data), iotest.ErrReader(broken)) }
	for want, r := range map[string]io.Reader{
		"data: 1\n\n":             set.Reader(then([]byte("data: 1\n\ndummy-sec")), Lines),
		string(envelope("one")):   set.Reader(then(append(envelope("one"), envelope("dummy-secret-1")[:12]...)), Envelopes),
		string(frame(0x81, "hi")): set.WebSocket(then(frame(0x81, "hi"))),
	} {
		got, err := io.ReadAll(r)
		assert.ErrorIs(t, err, broken)
		assert.Equal(t, want, string(got))
	}
}

func TestEnvelopes(t *testing.T) {
	seeds(func(random *rand.Rand) {
		var sent, want []byte
		for range 3 {
			message := sample(random)
			sent, want = append(sent, envelope(string(message))...), append(want, envelope(reference(message))...)
		}
		require.Equal(t, want, readAll(t, New(secrets...).Reader(split(random, sent), Envelopes)))
	})
	_, err := io.ReadAll(New(secrets...).Reader(strings.NewReader("\x01\x00\x00\x00\x01x"), Envelopes))
	assert.ErrorIs(t, err, ErrUnreadable)
}

func TestAFragmentedWebSocketMessage(t *testing.T) {
	const continuation, text, ping = 0, 1, 9
	seeds(func(random *rand.Rand) {
		message, opcode := sample(random), byte(text)
		var sent []byte
		for _, piece := range *split(random, message) {
			sent = append(append(sent, frame(opcode, string(piece))...), frame(finalBit|ping, secrets[0])...)
			opcode = continuation
		}
		sent = append(sent, frame(finalBit|opcode, "")...)

		var joined []byte
		for r := bytes.NewReader(readAll(t, New(secrets...).WebSocket(split(random, sent)))); r.Len() > 0; {
			first, length, err := readFrameHeader(r)
			require.NoError(t, err)
			payload := make([]byte, length)
			_, err = io.ReadFull(r, payload)
			require.NoError(t, err)
			if first&controlBit != 0 {
				require.Equal(t, reference([]byte(secrets[0])), string(payload))
			} else {
				joined = append(joined, payload...)
			}
		}
		require.Equal(t, reference(message), string(joined))
	})
}

func FuzzFraming(f *testing.F) {
	f.Add(envelope("a message"))
	f.Add(append(frame(1, "a frag"), frame(finalBit, "ment")...))
	f.Fuzz(func(t *testing.T, data []byte) {
		set := New(secrets...)
		passed, err := io.ReadAll(set.Watch(bytes.NewReader(data), Envelopes, func(string) error { return nil }))
		require.True(t, bytes.HasPrefix(data, passed))
		require.True(t, err != nil || len(passed) == len(data))
		framed, _ := io.ReadAll(set.WebSocket(bytes.NewReader(data)))
		require.LessOrEqual(t, len(framed), 5*len(data))
	})
}
