//go:build linux

package image

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestSilenceBreaksADownloadOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		err := ask(t, &transport{next: stub(func(r *http.Request) *http.Response {
			body, w := io.Pipe()
			context.AfterFunc(r.Context(), func() { w.CloseWithError(r.Context().Err()) })
			time.AfterFunc(idleTimeout-time.Second, func() { fmt.Fprint(w, "some") })
			return &http.Response{StatusCode: 200, Body: body}
		})}, "GET", "https://registry.test/", nil)
		assert.Equal(t, io.ErrUnexpectedEOF, err)
		assert.Equal(t, 2*idleTimeout-time.Second, time.Since(began))
	})
}

// piped is net/http's own client, over a connection in memory whose other end serve has.
func piped(serve func(net.Conn)) *transport {
	return &transport{onLoopback: true, next: &http.Transport{
		DisableKeepAlives: true, ResponseHeaderTimeout: idleTimeout,
		DialContext: func(context.Context, string, string) (net.Conn, error) {
			client, server := net.Pipe()
			go serve(server)
			return client, nil
		},
	}}
}

func TestAnUploadEndsOnlyOnceItStopsMoving(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const pause = idleTimeout - time.Second
		began := time.Now()
		err := ask(t, piped(func(conn net.Conn) {
			for range 3 {
				time.Sleep(pause)
				_, err := io.CopyN(io.Discard, conn, 100<<10)
				assert.NoError(t, err)
			}
		}), "PUT", "http://localhost/", bytes.NewReader(make([]byte, 1<<20)))
		assert.ErrorIs(t, err, errStalled)
		assert.Equal(t, 3*pause+idleTimeout, time.Since(began))
	})
}

type slowReader struct{ io.Reader }

func (r slowReader) Read(p []byte) (int, error) {
	time.Sleep(2 * idleTimeout)
	return r.Reader.Read(p)
}

func TestASlowSourceOrALongAnswerIsNoStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		assert.NoError(t, ask(t, piped(func(conn net.Conn) {
			defer conn.Close()
			req, err := http.ReadRequest(bufio.NewReader(conn))
			if assert.NoError(t, err) {
				_, err = io.Copy(io.Discard, req.Body)
			}
			assert.NoError(t, err)
			for _, part := range []string{"HTTP/1.1 201 Created\r\nContent-Length: 2\r\n\r\n", "o", "k"} {
				time.Sleep(idleTimeout - time.Second)
				fmt.Fprint(conn, part)
			}
		}), "PUT", "http://localhost/", slowReader{strings.NewReader("layer")}))
	})
}

func TestALateAnswerIsNotCalledAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		err := ask(t, piped(func(conn net.Conn) {
			time.Sleep(time.Second)
			_, _ = io.Copy(io.Discard, conn)
		}), "PUT", "http://localhost/", strings.NewReader("layer"))
		assert.ErrorContains(t, err, "awaiting response headers")
	})
}

func TestAnUploadIsStillWatchedAfterAnEarlyAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source, layer := io.Pipe()
		req, err := http.NewRequestWithContext(t.Context(), "PUT", "http://localhost/", source)
		require.NoError(t, err)
		go func() {
			resp, err := piped(func(conn net.Conn) {
				_, err := http.ReadRequest(bufio.NewReader(conn))
				assert.NoError(t, err)
				fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n")
			}).RoundTrip(req)
			if assert.NoError(t, err) {
				t.Cleanup(func() { resp.Body.Close() })
			}
		}()
		began := time.Now()
		_, err = layer.Write(make([]byte, 1<<20))
		assert.ErrorIs(t, err, io.ErrClosedPipe)
		assert.Equal(t, idleTimeout, time.Since(began))
	})
}

func TestLittleOfAnUploadWaitsInTheKernel(t *testing.T) {
	m := startMock(t)
	var unsent int
	ctx := withoutLogging(t.Context())
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		raw, err := got.Conn.(*net.TCPConn).SyscallConn()
		require.NoError(t, err)
		require.NoError(t, raw.Control(func(fd uintptr) {
			unsent, err = unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT)
		}))
		require.NoError(t, err)
	}})
	_, _, err := m.endpoint(ctx, t).Resolve(ctx, m.ref)
	require.NoError(t, err)
	assert.Equal(t, 128<<10, unsent)
}
