package egress

import (
	"bytes"
	"context"
	"encoding/binary"
	"hash/crc32"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/text/redact"
)

// checkedFrame returns a frame of an event stream, with no headers and with its checksums.
func checkedFrame(payload string) []byte {
	frame := binary.BigEndian.AppendUint32(nil, uint32(preludeBytes+len(payload)+checksumBytes))
	frame = binary.BigEndian.AppendUint32(frame, 0)
	frame = binary.BigEndian.AppendUint32(frame, crc32.ChecksumIEEE(frame))
	frame = append(frame, payload...)
	return binary.BigEndian.AppendUint32(frame, crc32.ChecksumIEEE(frame))
}

func TestAnEventStreamIsMaskedFrameByFrame(t *testing.T) {
	w, key := newKeyedWorld(t)
	next := make(chan []byte, 1)
	w.serve(func(rw http.ResponseWriter, r *http.Request) {
		rw.Header().Set("Content-Type", eventStreamType)
		for http.NewResponseController(rw).Flush() == nil {
			select {
			case data := <-next:
				_, _ = rw.Write(data)
			case <-r.Context().Done():
				return
			}
		}
	})
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	response, err := w.client(true).Do(w.request(http.MethodGet, "https://api.test", nil, "Authorization", key).WithContext(ctx))
	require.NoError(t, err)
	defer response.Body.Close()
	for _, payload := range []string{"{}", "", "quoted " + realValue, strings.Repeat(realValue+" ", 10_000)} {
		next <- checkedFrame(payload)
		want := checkedFrame(strings.ReplaceAll(payload, realValue, strings.Repeat("*", len(realValue))))
		got := make([]byte, len(want))
		_, err := io.ReadFull(response.Body, got)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}

	// A frame that ends inside a secret has no valid checksum.
	next <- append(checkedFrame(realValue[:10])[:preludeBytes], realValue...)
	rest, err := io.ReadAll(response.Body)
	require.Error(t, err)
	require.NoError(t, ctx.Err())
	assert.NotContains(t, string(rest), realValue[:4])
}

func TestWhatOnlyClaimsToBeAnEventStreamIsMasked(t *testing.T) {
	w, key := newKeyedWorld(t)
	w.serve(func(rw http.ResponseWriter, r *http.Request) {
		rw.Header().Set("Content-Type", eventStreamType)
		_, _ = io.WriteString(rw, r.Header.Get("Authorization"))
	})
	assert.Equal(t, strings.Repeat("*", len(realValue)), w.get("https://api.test", "Authorization", key).text)
}

func FuzzFrames(f *testing.F) {
	f.Add(append(checkedFrame("{}"), checkedFrame(realValue)...))
	f.Fuzz(func(t *testing.T, stream []byte) {
		masked, err := io.ReadAll(&frameMasker{from: bytes.NewReader(stream), forms: redact.New(realValue)})
		assert.NotContains(t, string(masked), realValue)
		if err == nil {
			assert.Len(t, masked, len(stream))
		}
	})
}
