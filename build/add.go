package build

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"regexp"
	"strings"
	"time"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/opencontainers/go-digest"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/provider"
)

// A download is a file that ADD has fetched.
type download struct {
	// name is the end of its URL, and path the temporary file.
	name, path string
	modified   time.Time
	sum        digest.Digest
	unpack     bool
}

// add obeys ADD.
func (j *job) add(ctx context.Context, command *instructions.AddCommand) (built.Step, error) {
	t := j.newTransfer(command.SourcesAndDest)
	t.Chown, t.Chmod, t.Exclude, t.Link = command.Chown, command.Chmod, command.ExcludePatterns, command.Link
	t.Unpack = command.Unpack == nil || *command.Unpack
	t.SourcePaths = nil
	var addresses []string
	for _, source := range command.SourcePaths {
		isHTTP := strings.HasPrefix(source, "http://") || strings.HasPrefix(source, "https://")
		repository, _, _ := strings.Cut(source, "#")
		switch {
		case isHTTP && strings.HasSuffix(repository, ".git"), !isHTTP && gitAddress.MatchString(source):
			return built.Step{}, unsupported("a git repository; clone it with RUN")
		case isHTTP:
			addresses = append(addresses, source)
		default:
			t.SourcePaths = append(t.SourcePaths, source)
		}
	}
	unpack := command.Unpack != nil && *command.Unpack
	fetchAndTransfer := func() (built.Step, error) {
		downloads, err := j.fetchAll(ctx, addresses, digest.Digest(command.Checksum))
		for i, d := range downloads {
			defer os.Remove(d.path)
			downloads[i].unpack = unpack
			t.Downloads = append(t.Downloads, fmt.Sprint(d.name, " ", d.sum, " ", unpack))
		}
		if err != nil {
			return built.Step{}, err
		}
		return j.transferFromContext(ctx, t, downloads)
	}
	if command.Checksum == "" {
		return fetchAndTransfer()
	}
	if len(addresses) != 1 || len(t.SourcePaths) > 0 || digest.Digest(command.Checksum).Validate() != nil {
		return built.Step{}, fmt.Errorf("%w: --checksum takes sha256:HEX, and one URL", sandbox.ErrInvalid)
	}
	return j.cached(j.key(t, addresses, command.Checksum, unpack), fetchAndTransfer)
}

var gitAddress = regexp.MustCompile(`^(git://|ssh://|\w+@[\w.-]+:)`)

// fetchAll downloads through the gateway of an empty sandbox, so that the policy decides, and its log records.
func (j *job) fetchAll(ctx context.Context, addresses []string, sum digest.Digest) (downloads []download, _ error) {
	if len(addresses) == 0 {
		return nil, nil
	}
	spec := j.stepSpec()
	spec.Require = append(spec.Require, provider.Egress)
	err := j.inSandbox(ctx, scratch(), spec, func(sb sandbox.Sandbox) error {
		gateway := j.host.GateOf(sb).Gateway()
		roots, err := x509.SystemCertPool()
		if err != nil {
			roots = x509.NewCertPool()
		}
		roots.AppendCertsFromPEM(gateway.Identity().Certificate())
		client := &http.Client{Timeout: j.opts.Spec.Lifetime, Transport: &http.Transport{
			DialContext: gateway.DialContext, TLSClientConfig: &tls.Config{RootCAs: roots},
			DisableKeepAlives: true, DisableCompression: true, ResponseHeaderTimeout: time.Minute,
		}}
		for _, address := range addresses {
			d, err := j.fetch(ctx, client, address, sum, cmp.Or(sb.Info().Limits.Disk, maxLayerSize))
			downloads = append(downloads, d)
			if err != nil {
				return err
			}
		}
		return nil
	})
	return downloads, err
}

// fetch downloads at most limit bytes. If sum is set, they must have that digest.
func (j *job) fetch(
	ctx context.Context, client *http.Client, address string, sum digest.Digest, limit int64,
) (d download, _ error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return d, err
	}
	response, err := client.Do(request)
	if err != nil {
		return d, errors.Unwrap(err) // without the URL, which after a redirect may be a credential
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return d, fmt.Errorf("%s answered %d", request.URL.Host, response.StatusCode)
	}
	file, err := os.CreateTemp(j.store.Dir, "")
	if err != nil {
		return d, err
	}
	defer file.Close()
	d = download{name: path.Base(path.Join("/", request.URL.Path)), path: file.Name(), modified: time.Unix(0, 0)}
	if d.name == "/" {
		d.name = "__unnamed__" // as Docker calls it
	}
	if modified, err := http.ParseTime(response.Header.Get("Last-Modified")); err == nil {
		d.modified = modified
	}
	digester := cmp.Or(sum, digest.FromString("")).Algorithm().Digester()
	size, err := io.Copy(io.MultiWriter(file, digester.Hash()), io.LimitReader(response.Body, limit+1))
	d.sum = digester.Digest()
	switch {
	case err != nil:
		return d, err
	case size > limit:
		return d, fmt.Errorf("%w: the download is larger than the disk limit", sandbox.ErrLimit)
	case sum != "" && d.sum != sum:
		return d, fmt.Errorf("the download has the digest %s, and not %s", d.sum, sum)
	}
	return d, nil
}

func (c *copier) copyDownload(ctx context.Context, d download) error {
	file, err := os.Open(d.path)
	if err != nil {
		return err
	}
	defer file.Close()
	if d.unpack {
		if isArchive, err := c.unpackIfArchive(ctx, file); isArchive || err != nil {
			return err
		}
	}
	info, err := file.Stat()
	if err != nil {
		return err
	}
	return c.placeFile(d.name, provider.Entry{Mode: 0o600, ModTime: d.modified}, info.Size(), file)
}
