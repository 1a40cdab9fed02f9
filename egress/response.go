package egress

import (
	"bytes"
	"compress/gzip"
	"compress/zlib"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/sandbox/sandbox/internal/text/redact"
)

const maxZstdWindow = 8 << 20

// requestPlainResponse asks for an uncompressed response, which can be searched for secrets. That also
// keeps a guest from learning a secret by how well its guesses compress.
func requestPlainResponse(header http.Header) {
	header.Set("Accept-Encoding", "identity")
	for _, name := range []string{"Grpc-Accept-Encoding", "Connect-Accept-Encoding", "Sec-Websocket-Extensions"} {
		header.Del(name)
	}
}

// framingOf returns how a body of this content type is divided into messages.
func framingOf(header http.Header) redact.Framing {
	kind := strings.ToLower(header.Get("Content-Type"))
	if strings.HasPrefix(kind, "application/grpc") && !strings.Contains(kind, "-text") ||
		strings.HasPrefix(kind, "application/connect+") {
		return redact.Envelopes
	}
	return redact.Lines
}

// redactResponse masks forms in a response's headers, body and trailers. It returns false if the response is in
// a form that cannot be searched. widened is nil unless the request had a range.
func redactResponse(response *http.Response, forms redact.Set, widened *widenedRange) bool {
	redactHeader(response.Header, forms)
	redactHeader(response.Trailer, forms) // only their names are known yet
	switch response.StatusCode {
	case http.StatusPartialContent:
		return widened.cut(response, forms)
	case http.StatusSwitchingProtocols:
		conn, ok := response.Body.(io.ReadWriteCloser)
		if !ok || !isWebSocket(response.Header) || response.Header["Sec-Websocket-Extensions"] != nil {
			return false
		}
		response.Body = struct {
			io.Reader
			io.WriteCloser
		}{forms.WebSocket(conn), conn}
		return true
	}

	body := response.Body
	var plain io.Reader = body
	if encoding := contentEncoding(response.Header); encoding != "" {
		decode := decoders[encoding]
		if decode == nil {
			return false
		}
		plain = &lazyReader{from: body, decode: decode}
		response.Header.Del("Content-Encoding")
		response.Header.Del("Content-Length")
		response.ContentLength = -1
	}
	response.Body = readCloser{maskBody(plain, response.Header, forms), closerFunc(func() error {
		err := body.Close()
		redactHeader(response.Trailer, forms) // the proxy reads the trailers after Close
		return err
	})}
	return true
}

// maskBody masks a body so that each of its messages passes as soon as it has ended.
func maskBody(body io.Reader, header http.Header, forms redact.Set) io.Reader {
	if mediaType(header) == eventStreamType {
		return &frameMasker{from: body, forms: forms}
	}
	return forms.Reader(body, framingOf(header))
}

// mediaType returns the Content-Type in lower case, without its parameters.
func mediaType(header http.Header) string {
	kind, _, _ := strings.Cut(header.Get("Content-Type"), ";")
	return strings.ToLower(strings.TrimSpace(kind))
}

// isFromStorage reports whether a response is a stored object, or another successful answer of S3's.
func isFromStorage(response *http.Response) bool {
	return response.StatusCode/100 == 2 &&
		(response.Header.Get("Last-Modified") != "" || response.Header.Get("X-Amz-Request-Id") != "")
}

// contentEncoding returns "" for a body that is not encoded.
func contentEncoding(header http.Header) string {
	encoding := strings.ToLower(strings.Join(header["Content-Encoding"], ","))
	if encoding == "identity" {
		return ""
	}
	return encoding
}

// replaceBody gives a response a status and a body of the gateway's own.
func replaceBody(response *http.Response, status int, body []byte) {
	response.StatusCode = status
	response.Body = readCloser{bytes.NewReader(body), response.Body}
	response.ContentLength = int64(len(body))
	response.Header.Set("Content-Length", strconv.Itoa(len(body)))
}

// redactHeader masks forms in the values, and drops each header whose name holds a form.
func redactHeader(header http.Header, forms redact.Set) {
	for name, values := range header {
		for i, value := range values {
			values[i] = forms.String(value)
		}
		if forms.InAnyCase(name) { // net/http has changed the case of the name
			delete(header, name)
		}
	}
}

// decoders holds the content encodings that can be searched, for servers that compress although asked not to.
var decoders = map[string]func(io.Reader) (io.Reader, error){
	"gzip":    func(r io.Reader) (io.Reader, error) { return gzip.NewReader(r) },
	"deflate": func(r io.Reader) (io.Reader, error) { return zlib.NewReader(r) },
	"zstd": func(r io.Reader) (io.Reader, error) {
		return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	},
}

// A lazyReader starts to decode at the first read, so that the header need not wait for the body.
type lazyReader struct {
	from   io.Reader
	decode func(io.Reader) (io.Reader, error)
}

func (r *lazyReader) Read(p []byte) (int, error) {
	if r.decode != nil {
		decoded, err := r.decode(r.from)
		if err != nil {
			return 0, err
		}
		r.from = decoded
		r.decode = nil
	}
	return r.from.Read(p)
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }
