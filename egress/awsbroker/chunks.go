package awsbroker

import (
	"bufio"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// signedChunks is the hash that announces a body in chunks, each with a signature that depends on the one before.
const signedChunks = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"

const (
	trailerSignature = "x-amz-trailer-signature:"
	maxTrailer       = 16 << 10
)

var (
	chunkHeader = regexp.MustCompile(`^([0-9a-fA-F]{1,8});chunk-signature=[0-9a-f]{64}\r\n$`)
	errChunks   = errors.New("the body's signed chunks are malformed")
)

// A chunkSigner reads such a body, and yields it with new signatures. Those have the same length as the old.
type chunkSigner struct {
	from *bufio.Reader
	// hold is called before the buffer grows, with the number of bytes more.
	hold func(size int64) error
	key  []byte
	// context is the time and the scope, as each signature has them. previous is the last signature.
	context, previous string

	buffer []byte
	// ready is the output that has not been read yet. isDone says that no more follows.
	ready  net.Buffers
	isDone bool
}

func newChunkSigner(body io.Reader, secret string, asked scope, at time.Time, seed string) *chunkSigner {
	path := []string{at.Format("20060102"), asked.region, asked.service, "aws4_request"}
	key := []byte("AWS4" + secret)
	for _, part := range path {
		key = mac(key, part)
	}
	return &chunkSigner{
		from: bufio.NewReader(body), key: key, previous: seed,
		context: at.Format("20060102T150405Z") + "\n" + strings.Join(path, "/"),
	}
}

func mac(key []byte, text string) []byte {
	h := hmac.New(sha256.New, key)
	h.Write([]byte(text))
	return h.Sum(nil)
}

// signNext returns the signature of the next part, which has these hashes.
func (c *chunkSigner) signNext(kind string, hashes ...[sha256.Size]byte) string {
	text := fmt.Appendf(nil, "AWS4-HMAC-SHA256-%s\n%s\n%s", kind, c.context, c.previous)
	for _, hash := range hashes {
		text = fmt.Appendf(text, "\n%x", hash)
	}
	c.previous = fmt.Sprintf("%x", mac(c.key, string(text)))
	return c.previous
}

func (c *chunkSigner) Read(p []byte) (int, error) {
	if len(c.ready) == 0 && !c.isDone {
		if err := c.readChunk(); err != nil {
			return 0, err
		}
	}
	n, err := c.ready.Read(p)
	if !c.isDone {
		err = nil // only this chunk has ended
	}
	return n, err
}

// readChunk fills c.ready with the next chunk and, after the last, with the trailer.
func (c *chunkSigner) readChunk() error {
	line, _ := c.from.ReadSlice('\n') // what is cut short does not match
	header := chunkHeader.FindStringSubmatch(string(line))
	if header == nil {
		return errChunks
	}
	size, _ := strconv.ParseInt(header[1], 16, 64) // it has only digits
	if size > maxBody {
		return errLargeBody
	}
	if more := size + 2 - int64(len(c.buffer)); more > 0 {
		if err := c.hold(min(more, maxBody)); err != nil {
			return err
		}
		c.buffer = make([]byte, size+2)
	}
	data := c.buffer[:size+2] // with the line break after it
	if size == 0 {
		data = nil
	} else if _, err := io.ReadFull(c.from, data); err != nil || string(data[size:]) != "\r\n" {
		return errChunks
	}
	signature := c.signNext("PAYLOAD", sha256.Sum256(nil), sha256.Sum256(data[:size]))
	c.ready = net.Buffers{fmt.Appendf(nil, "%s;chunk-signature=%s\r\n", header[1], signature), data}
	if size > 0 {
		return nil
	}
	c.isDone = true
	return c.readTrailer()
}

// readTrailer adds all that follows the last chunk to c.ready: a blank line, or checksums and their signature.
func (c *chunkSigner) readTrailer() error {
	rest, err := io.ReadAll(io.LimitReader(c.from, maxTrailer))
	if err != nil {
		return err
	}
	fields, after, isSigned := strings.Cut(string(rest), trailerSignature)
	if len(rest) == maxTrailer || isSigned && len(after) < len(c.previous) {
		return errChunks
	}
	if isSigned {
		var canonical []byte
		for line := range strings.FieldsFuncSeq(fields, func(r rune) bool { return r == '\r' || r == '\n' }) {
			canonical = fmt.Appendln(canonical, line)
		}
		signature := c.signNext("TRAILER", sha256.Sum256(canonical))
		rest = []byte(fields + trailerSignature + signature + after[len(signature):])
	}
	c.ready = append(c.ready, rest)
	return nil
}
