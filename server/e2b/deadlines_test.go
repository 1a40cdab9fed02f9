package e2b

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type deadlineRecorder struct {
	http.ResponseWriter
	deadline time.Time
}

func (w *deadlineRecorder) SetReadDeadline(at time.Time) error {
	w.deadline = at
	return nil
}

func TestOnlyAStalledBodyMeetsADeadline(t *testing.T) {
	admitted := func(path string, proto int) (*deadlineRecorder, io.Reader) {
		w := &deadlineRecorder{ResponseWriter: httptest.NewRecorder()}
		r := httptest.NewRequestWithContext(context.WithValue(t.Context(), deadlineWriterKey{}, newDeadlineWriter(w)),
			http.MethodPost, path, iotest.OneByteReader(strings.NewReader("ab")))
		r.Pattern, r.ProtoMajor = processRoute, proto
		admit(r)
		return w, r.Body
	}
	synctest.Test(t, func(t *testing.T) {
		w, body := admitted("/process.Process/Start", 1)
		time.Sleep(stallTimeout / 2)
		_, err := body.Read(make([]byte, 1))
		require.NoError(t, err)
		assert.Equal(t, stallTimeout, time.Until(w.deadline), "each read renews it")
		_, err = io.ReadAll(body)
		require.NoError(t, err)
		assert.Zero(t, w.deadline, "the answer may take as long as it likes")

		w, _ = admitted("/process.Process/Start", 2)
		assert.Zero(t, w.deadline, "in HTTP/2 it would end a body that the server is slow to read")
		w, _ = admitted("/process.Process/StreamInput", 1)
		assert.Zero(t, w.deadline)
	})
}
