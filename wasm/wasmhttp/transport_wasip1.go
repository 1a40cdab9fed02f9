package wasmhttp

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"unsafe"
)

//go:wasmimport sandbox_egress connect
func connect(host string, port uint32, addTLS bool) int32

//go:wasmimport sandbox_egress read
func read(handle int32, buffer *byte, size uint32) int32

//go:wasmimport sandbox_egress write
func write(handle int32, buffer *byte, size uint32) int32

//go:wasmimport sandbox_egress close
func disconnect(handle int32)

// Transport is an [http.RoundTripper].
type Transport struct{}

// RoundTrip implements [http.RoundTripper].
func (Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	c, err := dial(req)
	if err != nil {
		if req.Body != nil {
			req.Body.Close()
		}
		return nil, err
	}
	// A refusal may come, and close the connection, before all has been sent.
	if err := req.Write(c); err != nil && !c.broken {
		c.Close()
		return nil, err
	}
	for r := bufio.NewReader(c); ; {
		response, err := http.ReadResponse(r, req)
		if err != nil {
			c.Close()
			return nil, err
		}
		if response.StatusCode >= http.StatusOK {
			response.Body = struct {
				io.Reader
				io.Closer
			}{response.Body, c}
			return response, nil
		}
	}
}

// dial opens a connection through the gateway to the host of req.
func dial(req *http.Request) (*conn, error) {
	standard, known := map[string]string{"http": "80", "https": "443"}[req.URL.Scheme]
	port, err := strconv.ParseUint(cmp.Or(req.URL.Port(), standard), 10, 16)
	if !known || err != nil {
		return nil, errors.New("only http and https URLs can be fetched")
	}
	if err := req.Context().Err(); err != nil {
		return nil, err
	}
	handle := connect(req.URL.Hostname(), uint32(port), req.URL.Scheme == "https")
	if handle < 0 {
		return nil, fmt.Errorf("the sandbox refused a connection to %s", req.URL.Host)
	}
	return &conn{handle: handle}, nil
}

var errBroken = errors.New("the connection is closed")

// A conn is a connection of the host's, by its handle. broken says that the last write fell short.
type conn struct {
	handle int32
	broken bool
}

func (c *conn) Read(p []byte) (int, error) {
	switch n := read(c.handle, unsafe.SliceData(p), uint32(len(p))); {
	case n < 0:
		return 0, errBroken
	case n == 0 && len(p) > 0:
		return 0, io.EOF
	default:
		return int(n), nil
	}
}

func (c *conn) Write(p []byte) (int, error) {
	n := int(write(c.handle, unsafe.SliceData(p), uint32(len(p))))
	c.broken = n < len(p)
	if c.broken {
		return max(n, 0), errBroken
	}
	return n, nil
}

func (c *conn) Close() error {
	disconnect(c.handle)
	return nil
}
