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

// maxUploadedFiles bounds the files in one form.
const maxUploadedFiles = 10_000

// fileQueryOf returns the user and the path that the query of a download or an upload names.
func fileQueryOf(r *http.Request, inst *instance) (c call, name string, _ error) {
	query, err := queryOf(r, "path", "username", "signature", "signature_expiration")
	return call{inst, query.Get("username")}, query.Get("path"), err
}

// download serves GET /files.
func download(w http.ResponseWriter, r *http.Request, inst *instance) error {
	c, name, err := fileQueryOf(r, inst)
	if err != nil {
		return err
	}
	name, err = c.resolve(r.Context(), name)
	if err != nil {
		return err
	}
	if r.Header.Get("Range") != "" {
		return c.downloadRange(w, r, name)
	}
	file, err := c.files().Open(r.Context(), name)
	if err != nil {
		return err
	}
	defer file.Close()
	// A file's size may be untrue, as in /proc, or may change. So only a file that is read whole gets a length.
	start, err := io.ReadAll(io.LimitReader(file, mebibyte))
	if err != nil {
		return err
	}
	if len(start) < mebibyte {
		w.Header().Set("Content-Length", strconv.Itoa(len(start)))
	}
	setDownloadHeaders(w, name)
	// A failure breaks the connection, or the client would take a part of the file for the whole.
	if _, err := w.Write(start); err != nil {
		panic(http.ErrAbortHandler)
	}
	if r.Method == http.MethodHead {
		return nil
	}
	if _, err := io.Copy(w, file); err != nil {
		panic(http.ErrAbortHandler)
	}
	return nil
}

func setDownloadHeaders(w http.ResponseWriter, name string) {
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Accept-Ranges", "bytes")
	disposition := mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(name)})
	w.Header().Set("Content-Disposition", cmp.Or(disposition, "attachment"))
}

// maxRanges bounds the ranges in one request, since each is a read in the guest and a record in the log.
const maxRanges = 16

// downloadRange is download for a request with a Range.
func (c call) downloadRange(w http.ResponseWriter, r *http.Request, name string) error {
	if strings.Count(r.Header.Get("Range"), ",") >= maxRanges {
		return badRequest("a request may have %d ranges", maxRanges)
	}
	file, err := c.files().FS(r.Context(), path.Dir(name)).Open(path.Base(name))
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	contents, canSeek := file.(io.ReadSeeker)
	if !canSeek || !info.Mode().IsRegular() {
		return badRequest("%.256q is not a file", name)
	}
	setDownloadHeaders(w, name)
	http.ServeContent(w, r, "", info.ModTime(), contents)
	return nil
}

// uploaded describes a file that an upload has written.
type uploaded struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

// upload serves POST /files, whose body is one file, or a form with several.
func (s *Server) upload(w http.ResponseWriter, r *http.Request, inst *instance) error {
	c, name, err := fileQueryOf(r, inst)
	if err != nil {
		return err
	}
	if err := s.checkDiskLimit(r.Context(), inst.tenant); err != nil {
		return s.hideHostError(err)
	}
	body := http.MaxBytesReader(w, r.Body, s.opts.Limits.Upload)
	switch strings.ToLower(r.Header.Get("Content-Encoding")) {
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
		err = u.writeParts(r.Context(), name, multipart.NewReader(body, params["boundary"]))
	} else {
		err = u.writeFile(r.Context(), name, body)
	}
	if err != nil {
		return err
	}
	writeJSON(w, http.StatusOK, u.written)
	return nil
}

// An upload is one request that writes files. Each file is written whole or not at all.
type upload struct {
	call
	metadata map[string]string
	written  []uploaded
}

// writeParts writes each file of a form. If name is set, the form must have one file, which goes there.
func (u *upload) writeParts(ctx context.Context, name string, parts *multipart.Reader) error {
	for {
		part, err := parts.NextRawPart()
		if isBodyRefused(err) {
			return err
		}
		switch {
		case err == io.EOF && len(u.written) > 0: // a wrapped io.EOF means that the body was cut short
			return nil
		case err != nil:
			return badRequest("the form has no file, or is malformed: %v", err)
		case part.FormName() != "file":
			return unsupported(`a form's part with any name but "file"`)
		case len(u.written) == maxUploadedFiles, len(u.written) == 1 && name != "":
			return badRequest("a form may have one file if the query has a path, and otherwise %d", maxUploadedFiles)
		}
		// The header is parsed here because part.FileName drops the directories.
		_, params, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		if err := u.writeFile(ctx, cmp.Or(name, params["filename"]), part); err != nil {
			return err
		}
	}
}

// writeFile writes one file with the upload's metadata, and adds it to u.written.
func (u *upload) writeFile(ctx context.Context, name string, contents io.Reader) error {
	if name == "" {
		return badRequest("no path")
	}
	name, err := u.resolve(ctx, name)
	if err != nil {
		return err
	}
	finish := u.watchers.expectWrite(name)
	err = u.create(ctx, name, func() error { return u.files().Write(ctx, name, contents, 0) })
	finish(err == nil)
	if err != nil {
		return err
	}
	if err := u.giveToUser(ctx, name); err != nil {
		return err
	}
	for key, value := range u.metadata {
		if err := u.files().SetAttribute(ctx, name, metadataPrefix+key, value); err != nil {
			return err
		}
	}
	u.written = append(u.written, uploaded{Name: path.Base(name), Type: "file", Path: name, Metadata: u.metadata})
	return nil
}
