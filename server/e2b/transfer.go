package e2b

import (
	"cmp"
	"compress/gzip"
	"context"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strconv"
	"strings"
)

const maxUploadedFiles = 10_000

func fileQueryOf(r *http.Request, g *guest) (c call, name string, _ error) {
	query, err := queryOf(r, "path", "username", "signature", "signature_expiration")
	return call{g, query.Get("username")}, query.Get("path"), err
}

func download(w http.ResponseWriter, r *http.Request, g *guest) error {
	c, name, err := fileQueryOf(r, g)
	if err == nil {
		name, err = c.resolve(r.Context(), name)
	}
	if err != nil {
		return err
	}
	file, err := c.files().Open(r.Context(), name)
	if err != nil {
		return err
	}
	defer file.Close()
	// A file's size may be untrue, as in /proc, or change. Only that of a short one is sure.
	start, err := io.ReadAll(io.LimitReader(file, mebibyte))
	if err != nil {
		return err
	}
	if len(start) < mebibyte {
		w.Header().Set("Content-Length", strconv.Itoa(len(start)))
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", cmp.Or(mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(name)}), "attachment"))
	if _, err = w.Write(start); err == nil && r.Method != http.MethodHead {
		_, err = io.Copy(w, file)
	}
	if err != nil {
		panic(http.ErrAbortHandler) // or a part would pass for the whole
	}
	return nil
}

type uploaded struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func (s *Server) upload(w http.ResponseWriter, r *http.Request, g *guest) error {
	c, name, err := fileQueryOf(r, g)
	if err != nil {
		return err
	}
	if err := s.checkRoom(r.Context(), g.tenant); err != nil {
		return s.conceal(err)
	}
	body := http.MaxBytesReader(w, r.Body, s.opts.Limits.Upload)
	switch encoding := strings.ToLower(r.Header.Get("Content-Encoding")); encoding {
	case "", "identity":
	case "gzip":
		plain, err := gzip.NewReader(body)
		if err != nil {
			return badRequest("the body is not gzip: %v", err)
		}
		body = http.MaxBytesReader(w, plain, s.opts.Limits.Upload)
	default:
		return unsupported("an upload in any encoding but gzip")
	}
	u := upload{call: c, metadata: map[string]string{}, written: []uploaded{}}
	for header := range r.Header {
		if key, isMetadata := strings.CutPrefix(strings.ToLower(header), "x-metadata-"); isMetadata {
			u.metadata[key] = r.Header.Get(header)
		}
	}
	if kind, params, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind == "multipart/form-data" {
		err = u.takeParts(r.Context(), name, multipart.NewReader(body, params["boundary"]))
	} else {
		err = u.take(r.Context(), name, body)
	}
	if err == nil {
		writeJSON(w, http.StatusOK, u.written)
	}
	return err
}

// An upload is one request's. Each file is written whole or not at all.
type upload struct {
	call
	metadata map[string]string
	written  []uploaded
}

func (u *upload) takeParts(ctx context.Context, name string, parts *multipart.Reader) error {
	for {
		part, err := parts.NextRawPart()
		if isCutOff(err) {
			return err
		}
		switch {
		case err == io.EOF && len(u.written) > 0: // one that is wrapped is a body that was cut short
			return nil
		case err != nil:
			return badRequest("the form has no file, or is malformed: %v", err)
		case part.FormName() != "file":
			return unsupported(`a form's part with any name but "file"`)
		case len(u.written) == maxUploadedFiles, len(u.written) == 1 && name != "":
			return badRequest("a form may have one file if the query has a path, and otherwise %d", maxUploadedFiles)
		}
		_, params, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition")) // FileName drops the directories
		if err := u.take(ctx, cmp.Or(name, params["filename"]), part); err != nil {
			return err
		}
	}
}

func (u *upload) take(ctx context.Context, name string, contents io.Reader) error {
	if name == "" {
		return badRequest("no path")
	}
	name, err := u.resolve(ctx, name)
	if err == nil {
		err = u.create(ctx, name, func() error { return u.files().Write(ctx, name, contents, 0) })
	}
	for key, value := range u.metadata {
		if err == nil {
			err = u.files().SetAttribute(ctx, name, metadataPrefix+key, value)
		}
	}
	u.written = append(u.written, uploaded{path.Base(name), "file", name, u.metadata})
	return err
}
