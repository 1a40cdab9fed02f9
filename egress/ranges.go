package egress

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/internal/text/redact"
)

// A guest that could ask for a few bytes at a time would read a secret in parts, none of which is masked. So the
// gateway asks for a range that is wider on each side than any secret, masks that, and cuts it back.

var (
	rangeHeader        = regexp.MustCompile(`^bytes=(\d{0,18})-(\d{0,18})$`)
	contentRangeHeader = regexp.MustCompile(`^bytes (\d{1,18})-(\d{1,18})/(\d{1,18})$`)
)

// A widenedRange is the range that a guest has asked for. first is negative for a suffix, and last for a range that
// runs to the end.
type widenedRange struct{ first, last, margin int64 }

// widenRange widens a request's range by margin. It drops any other than one range of bytes, and then returns nil.
func widenRange(header http.Header, margin int64) *widenedRange {
	parts := rangeHeader.FindStringSubmatch(strings.Join(header["Range"], ","))
	header.Del("Range")
	if parts == nil {
		return nil
	}
	first, firstErr := strconv.ParseInt(parts[1], 10, 64)
	last, lastErr := strconv.ParseInt(parts[2], 10, 64)
	switch {
	case firstErr != nil && last > 0:
		header.Set("Range", fmt.Sprint("bytes=-", last+margin))
		return &widenedRange{-last, -1, margin}
	case firstErr != nil, lastErr == nil && last < first:
		return nil
	case lastErr != nil:
		header.Set("Range", fmt.Sprintf("bytes=%d-", max(0, first-margin)))
		return &widenedRange{first, -1, margin}
	}
	header.Set("Range", fmt.Sprintf("bytes=%d-%d", max(0, first-margin), last+margin))
	return &widenedRange{first, last, margin}
}

var digestHeader = regexp.MustCompile(`(?i)digest|md5|checksum|crc|hash`)

// dropDigests removes the headers that may describe the bytes which the server sent. The guest gets other bytes, and a
// digest of a part of a secret would give that away.
func dropDigests(header http.Header) {
	maps.DeleteFunc(header, func(name string, _ []string) bool { return digestHeader.MatchString(name) })
}

// cut masks a partial response and makes it what the guest asked for. It returns false if the server has not sent the
// margins.
func (r *widenedRange) cut(response *http.Response, forms redact.Set) bool {
	parts := contentRangeHeader.FindStringSubmatch(strings.Join(response.Header["Content-Range"], ","))
	if r == nil || parts == nil || contentEncoding(response.Header) != "" {
		return false
	}
	var sent [3]int64
	for i := range sent {
		sent[i], _ = strconv.ParseInt(parts[i+1], 10, 64) // it has only digits
	}
	start, end, total := sent[0], sent[1], sent[2]
	first, last := r.first, total-1
	if first < 0 {
		first = max(0, total+first)
	}
	if r.last >= 0 {
		last = min(last, r.last)
	}
	if end < total-1 { // a server may send less than it was asked for
		last = min(last, end-r.margin)
	}
	if first >= total {
		replaceBody(response, http.StatusRequestedRangeNotSatisfiable, nil)
		response.Header.Set("Content-Range", fmt.Sprint("bytes */", total))
		return true
	}
	if start > max(0, first-r.margin) || end >= total || last < first {
		return false
	}
	dropDigests(response.Header)
	response.Header.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, last, total))
	response.ContentLength = last - first + 1
	response.Header.Set("Content-Length", fmt.Sprint(response.ContentLength))
	if response.Request.Method != http.MethodHead {
		masked := forms.Reader(&exactReader{response.Body, end - start + 1}, redact.Lines)
		response.Body = readCloser{io.LimitReader(skipping(masked, first-start), response.ContentLength), response.Body}
	}
	response.Trailer = nil
	return true
}

// skipping returns r without its first n bytes.
func skipping(r io.Reader, n int64) io.Reader {
	return &lazyReader{from: r, decode: func(r io.Reader) (io.Reader, error) {
		_, err := io.CopyN(io.Discard, r, n)
		return r, err
	}}
}

// An exactReader fails if its source ends early, so that the start of a secret at that end is never released.
type exactReader struct {
	from io.Reader
	left int64
}

func (r *exactReader) Read(p []byte) (int, error) {
	if r.left == 0 {
		return 0, io.EOF
	}
	n, err := r.from.Read(p[:min(int64(len(p)), r.left)])
	r.left -= int64(n)
	if errors.Is(err, io.EOF) && r.left > 0 {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}
