package awsbroker

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/sandbox/sandbox/egress"
)

const (
	hashHeader = "X-Amz-Content-Sha256"
	// maxBody bounds a body that must be read before it can be signed, and a chunk that is signed by itself.
	maxBody = 32 << 20
	// maxHeld bounds those that one broker has in memory together.
	maxHeld = 4 * maxBody
)

var (
	authorization = regexp.MustCompile(
		`^AWS4-HMAC-SHA256 +Credential=\w+/\d{8}/([\w-]*)/([\w-]+)/aws4_request, *SignedHeaders=([^, ]+), *Signature=`)
	// streamedHash matches the values of hashHeader with which a body is signed without being read first.
	streamedHash = regexp.MustCompile(
		`^([0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER|` + signedChunks + `(-TRAILER)?)$`)
)

// A signer implements [egress.Signer].
type signer struct {
	credentials aws.CredentialsProvider
	allow       []string
	// held counts the bytes of bodies that are in memory.
	held atomic.Int64
}

// A scope is what the guest's own signature says about its request.
type scope struct {
	region, service string
	headers         []string
}

// isStorage reports whether the service is S3 or one of its kind, whose bodies are data and whose paths are keys.
func (s scope) isStorage() bool {
	return slices.Contains([]string{"s3", "s3express", "s3-outposts", "s3-object-lambda"}, s.service)
}

func parseScope(header string) (_ scope, ok bool) {
	parts := authorization.FindStringSubmatch(header)
	if parts == nil || parts[2] != strings.ToLower(parts[2]) {
		return scope{}, false
	}
	return scope{parts[1], parts[2], strings.Split(parts[3], ";")}, true
}

func (s *signer) Claim(req *http.Request, id *egress.Identity) (egress.Sign, error) {
	if strings.Contains(req.URL.RawQuery, placeholderID(id)) {
		return nil, egress.Refuse("a presigned URL is not signed again, since whoever held it could then use it")
	}
	header := req.Header.Get("Authorization")
	if !strings.Contains(header, placeholderID(id)) {
		return nil, nil
	}
	asked, ok := parseScope(header)
	if !ok {
		return nil, egress.Refuse("only Signature Version 4 is signed again")
	}
	body, err := s.readUnlessStreamed(req, asked)
	if err != nil {
		return nil, err
	}
	if err := checkCall(req, asked, body, s.allow); err != nil {
		return nil, err
	}
	return func(req *http.Request) (egress.Signed, error) { return s.sign(req, asked) }, nil
}

// isStreamed reports whether a body is data, whose hash the guest gives or does without.
func isStreamed(req *http.Request, asked scope) bool {
	return (asked.isStorage() || asked.service == "glacier") && streamedHash.MatchString(req.Header.Get(hashHeader))
}

// readUnlessStreamed returns a body that must be hashed, and leaves req with a reader of the same bytes.
func (s *signer) readUnlessStreamed(req *http.Request, asked scope) ([]byte, error) {
	if isStreamed(req, asked) || req.Body == nil || req.Body == http.NoBody {
		return nil, nil
	}
	if strings.HasPrefix(req.Header.Get(hashHeader), "STREAMING-") {
		return nil, egress.Refuse("a stream of that kind is not signed again")
	}
	size := req.ContentLength
	if size < 0 {
		size = maxBody
	}
	if err := s.hold(req.Context(), size); err != nil {
		return nil, err
	}
	body, err := io.ReadAll(io.LimitReader(req.Body, size+1))
	if int64(len(body)) > size {
		return nil, errLargeBody
	}
	req.Body = readCloser{bytes.NewReader(body), req.Body}
	return body, err
}

type readCloser struct {
	io.Reader
	io.Closer
}

var errLargeBody = egress.Refuse("a body or a chunk that is signed whole may have %d MiB", maxBody>>20)

// hold counts size bytes of memory until ctx ends.
func (s *signer) hold(ctx context.Context, size int64) error {
	if size > maxBody {
		return errLargeBody
	}
	if s.held.Add(size) > maxHeld {
		s.held.Add(-size)
		return egress.Refuse("the sandbox is sending too many large requests at once")
	}
	context.AfterFunc(ctx, func() { s.held.Add(-size) })
	return nil
}

// payloadHash returns what the signature is to say about the body.
func payloadHash(req *http.Request, asked scope) (string, error) {
	if isStreamed(req, asked) {
		return req.Header.Get(hashHeader), nil
	}
	var body []byte
	if req.Body != nil && req.Body != http.NoBody {
		var err error
		if body, err = io.ReadAll(req.Body); err != nil { // Claim has bounded it, but the gateway may have changed it
			return "", err
		}
		req.Body = readCloser{bytes.NewReader(body), req.Body}
	}
	hash := fmt.Sprintf("%x", sha256.Sum256(body))
	if req.Header.Get(hashHeader) != "" {
		req.Header.Set(hashHeader, hash)
	}
	return hash, nil
}

// sign signs the headers that the guest has signed, and all of Amazon's own.
func (s *signer) sign(req *http.Request, asked scope) (signed egress.Signed, _ error) {
	ctx, now := req.Context(), time.Now().UTC()
	credentials, err := s.credentials.Retrieve(ctx)
	if err != nil { // which could quote a file or a program's output
		return signed, errors.New("the host has no AWS credentials, or they have expired")
	}
	signed.Credentials = []string{credentials.SecretAccessKey, credentials.SessionToken}
	hash, err := payloadHash(req, asked)
	if err != nil {
		return signed, err
	}
	req.Header.Del("X-Amz-Security-Token")
	draft := req.Clone(ctx)
	maps.DeleteFunc(draft.Header, func(name string, _ []string) bool {
		return !strings.HasPrefix(name, "X-Amz-") && !slices.Contains(asked.headers, strings.ToLower(name))
	})
	if !slices.Contains(asked.headers, "content-length") {
		draft.ContentLength = 0 // which leaves it unsigned
	}
	options := func(o *v4.SignerOptions) { o.DisableURIPathEscaping = asked.isStorage() }
	err = v4.NewSigner(options).SignHTTP(ctx, credentials, draft, hash, asked.service, asked.region, now)
	if err != nil {
		return signed, err
	}
	maps.Copy(req.Header, draft.Header)
	req.Host = draft.Host // the signer drops a default port
	_, signature, _ := strings.Cut(draft.Header.Get("Authorization"), "Signature=")
	if strings.HasPrefix(hash, signedChunks) && req.Body != nil {
		chunks := newChunkSigner(req.Body, credentials.SecretAccessKey, asked, now, signature)
		chunks.hold = func(size int64) error { return s.hold(ctx, size) }
		req.Body = readCloser{chunks, req.Body}
	}
	signed.Sent = slices.Concat(quotedForms(credentials.SessionToken), quotedForms(signature))
	if len(credentials.AccessKeyID) >= minMaskedID {
		signed.Sent = append(signed.Sent, credentials.AccessKeyID)
	}
	signed.NeverEchoes = asked.isStorage()
	return signed, nil
}

// quotedForms returns the ways in which a server may quote text. When S3 refuses a signature, it lists the bytes of the
// request and of the string to sign in hexadecimal.
func quotedForms(text string) []string {
	inJSON := strings.ReplaceAll(text, "/", `\/`)
	return slices.Compact([]string{text, inJSON, url.QueryEscape(text), fmt.Sprintf("% x", text)})
}

// minMaskedID is the length of AWS's own ids. Those of other servers may be common words, such as "admin".
const minMaskedID = 16
