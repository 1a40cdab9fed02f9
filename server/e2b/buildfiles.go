package e2b

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
)

// The files of a COPY arrive as an archive, which the client names by a hash. Each becomes one of the tenant's images,
// so nothing is unpacked on the host but by the code that reads any image.

// buildFilesRoute takes no API key, since the SDKs send none. Its URL is signed.
const buildFilesRoute = "PUT /uploads/{tenant}/{hash}"

const (
	uploadsPrefix = "e2b/uploads/"
	// An upload is offered again for half of uploadAge, so that it outlasts any build that counts on it.
	uploadAge = 24 * time.Hour
)

var filesHash = regexp.MustCompile(`^[0-9a-f]{16,128}$`)

// signUpload returns the signature that lets anyone upload one archive for a tenant, until a time in seconds.
func (t *tenant) signUpload(hash, expires string) string {
	mac := hmac.New(sha256.New, []byte(t.key))
	fmt.Fprintf(mac, "upload %q %q", hash, expires)
	return hex.EncodeToString(mac.Sum(nil))
}

// offerUpload serves GET /templates/{name}/files/{hash}.
func (s *Server) offerUpload(r *http.Request, t *tenant, _ *builtTemplate) (reply, error) {
	hash := r.PathValue("hash")
	if !filesHash.MatchString(hash) {
		return reply{}, badRequest("the hash of files is in hexadecimal")
	}
	images, err := build.List(r.Context(), t.manager)
	isPresent := slices.ContainsFunc(images, func(img build.Image) bool {
		return img.Name == uploadsPrefix+hash && time.Since(img.Created) < uploadAge/2
	})
	expires := strconv.FormatInt(time.Now().Add(uploadTimeout).Unix(), 10)
	address := url.URL{
		Scheme: "http", Host: r.Host, Path: path.Join("/uploads", t.name, hash),
		RawQuery: url.Values{"expires": {expires}, "signature": {t.signUpload(hash, expires)}}.Encode(),
	}
	if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
		address.Scheme = "https"
	}
	return reply{status: http.StatusCreated, body: map[string]any{"present": isPresent, "url": address.String()}}, err
}

// receiveBuildFiles serves buildFilesRoute.
func (s *Server) receiveBuildFiles(w http.ResponseWriter, r *http.Request) {
	t, err := s.authorizeUpload(r)
	if err == nil {
		err = s.storeBuildFiles(w, r, t)
	}
	if err != nil {
		writeError(w, s.hideHostError(err))
	}
}

func (s *Server) authorizeUpload(r *http.Request) (*tenant, error) {
	query := r.URL.Query()
	expiry, _ := strconv.ParseInt(query.Get("expires"), 10, 64) // what is malformed has no signature
	for _, t := range s.tenants {
		isSigned := equalSecrets(query.Get("signature"), t.signUpload(r.PathValue("hash"), query.Get("expires")))
		if isSigned && t.name == r.PathValue("tenant") && time.Now().Unix() <= expiry {
			return t, nil
		}
	}
	return nil, statusError(http.StatusUnauthorized, "the signature is wrong, or has expired")
}

func (s *Server) storeBuildFiles(w http.ResponseWriter, r *http.Request, t *tenant) error {
	leave, err := t.requests.enter()
	if err != nil {
		return err
	}
	defer leave()
	// Uploads take turns, so that the disk is measured between them and their decompressors' memory is bounded.
	select {
	case t.uploading <- struct{}{}:
		defer func() { <-t.uploading }()
	case <-r.Context().Done():
		return r.Context().Err()
	}
	admit(r)
	if err := s.checkDiskLimit(r.Context(), t); err != nil {
		return err
	}
	defer t.stored.invalidate()
	most := s.opts.Limits.Upload
	_, err = build.Import(r.Context(), t.manager, http.MaxBytesReader(w, r.Body, most),
		uploadsPrefix+r.PathValue("hash"), most)
	if errors.Is(err, sandbox.ErrLimit) {
		return statusError(http.StatusRequestEntityTooLarge, "the files are larger than %d bytes", most)
	}
	return err
}

// removeOldUploads deletes a tenant's uploads that are older than age.
func removeOldUploads(ctx context.Context, t *tenant, age time.Duration) error {
	images, err := build.List(ctx, t.manager)
	for _, img := range images {
		if strings.HasPrefix(img.Name, uploadsPrefix) && time.Since(img.Created) >= age {
			if failure := build.Remove(t.manager, img.Name); !errors.Is(failure, sandbox.ErrImageNotFound) {
				err = errors.Join(err, failure)
			}
		}
	}
	return err
}
