package compose

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// A fileCopy is something to put in a new sandbox at guest: the project's file or directory host, or else text. With
// neither it is an empty directory that anybody may write to.
type fileCopy struct {
	guest, host string
	text        *string
	// covered has the service's mount points, clean. What host has at one of those is hidden, and so is not copied.
	covered []string
}

func (r *reader) readMounts(s *Service, model *types.Project, config types.ServiceConfig) {
	for i, v := range config.Volumes {
		if err := r.addVolume(s, model, v); err != nil {
			r.refuse(s.Name, err, "volumes", i)
		}
	}
	for _, entry := range config.Tmpfs {
		dir, _, _ := strings.Cut(entry, ":")
		s.copies = append(s.copies, fileCopy{guest: dir})
	}
	for i, use := range config.Configs {
		target := cmp.Or(use.Target, "/"+use.Source)
		if err := r.addFile(s, model, types.FileObjectConfig(model.Configs[use.Source]), target); err != nil {
			r.refuse(s.Name, err, "configs", i)
		}
	}
	for i, use := range config.Secrets {
		target := cmp.Or(use.Target, use.Source)
		if !path.IsAbs(target) {
			target = "/run/secrets/" + target
		}
		if err := r.addFile(s, model, types.FileObjectConfig(model.Secrets[use.Source]), target); err != nil {
			r.refuse(s.Name, err, "secrets", i)
		}
	}
	var covered []string
	for _, v := range config.Volumes {
		covered = append(covered, path.Clean(v.Target))
	}
	for _, c := range s.copies {
		covered = append(covered, path.Clean(c.guest))
	}
	for i := range s.copies {
		s.copies[i].covered = covered
	}
}

func (r *reader) addVolume(s *Service, model *types.Project, v types.ServiceVolumeConfig) error {
	switch {
	case v.Type == types.VolumeTypeBind:
		return r.addBind(s, v)
	case v.Type == types.VolumeTypeTmpfs:
		s.copies = append(s.copies, fileCopy{guest: v.Target})
		return nil
	case v.Type != types.VolumeTypeVolume:
		return fmt.Errorf("the type %s is not supported", v.Type)
	case v.Source == "": // the sandbox's own files serve as an anonymous volume
		return nil
	}
	volume, first := model.Volumes[v.Source], r.volumeUsers[v.Source]
	switch {
	case bool(volume.External), len(volume.DriverOpts) > 0, cmp.Or(volume.Driver, "local") != "local":
		return fmt.Errorf("the volume %s is outside the project", v.Source)
	case first != "", v.Volume != nil && v.Volume.Subpath != "":
		return fmt.Errorf("the volume %s can be mounted only once, and whole; %s has it", v.Source, cmp.Or(first, s.Name))
	}
	r.volumeUsers[v.Source] = s.Name
	s.volumes = append(s.volumes, sandbox.Mount{Path: v.Target, Volume: v.Source})
	return nil
}

// addBind makes a copy of what the project has at the path. Where it has nothing, the service means to keep data.
func (r *reader) addBind(s *Service, v types.ServiceVolumeConfig) error {
	if strings.HasSuffix(v.Source, "docker.sock") {
		return errors.New("the Docker socket would give it the host")
	}
	host, err := r.resolve(v.Source)
	if err != nil {
		return err
	}
	info, err := os.Stat(host)
	switch {
	case errors.Is(err, fs.ErrNotExist), err == nil && info.IsDir() && isEmptyDir(host):
		name := fmt.Sprintf("%s.%.4x", s.Name, sha256.Sum256([]byte(v.Target)))
		s.volumes = append(s.volumes, sandbox.Mount{Path: v.Target, Volume: name})
	case err != nil:
		return fileops.Cause(err)
	case !info.IsDir() && !info.Mode().IsRegular():
		return fmt.Errorf("%.200q is not a file or a directory", v.Source)
	default:
		s.copies = append(s.copies, fileCopy{guest: v.Target, host: host})
	}
	return nil
}

// isEmptyDir also accepts a directory that has only the file which makes git keep it.
func isEmptyDir(dir string) bool {
	entries, err := os.ReadDir(dir)
	return err == nil && !slices.ContainsFunc(entries, func(e fs.DirEntry) bool {
		return !slices.Contains([]string{".gitkeep", ".keep", ".gitignore"}, e.Name())
	})
}

// addFile adds a config or a secret.
func (r *reader) addFile(s *Service, model *types.Project, file types.FileObjectConfig, target string) error {
	text := file.Content
	switch {
	case bool(file.External), file.Driver != "":
		return errors.New("it is outside the project")
	case file.Environment != "":
		var isPassed bool
		if text, isPassed = model.Environment[file.Environment]; !isPassed {
			return fmt.Errorf("the variable %s is not passed", file.Environment)
		}
	case file.File != "":
		host, err := r.resolve(file.File)
		if _, statErr := os.Stat(host); err != nil || statErr != nil {
			return cmp.Or(err, fileops.Cause(statErr))
		}
		s.copies = append(s.copies, fileCopy{guest: target, host: host})
		return nil
	}
	s.copies = append(s.copies, fileCopy{guest: target, text: &text})
	return nil
}

// makeCopies is a [sandbox.Member.Prepare]. The copies belong to the service's user, if that may write there.
func (s Service) makeCopies(ctx context.Context, sb sandbox.Sandbox) error {
	copies := slices.Clone(s.copies)
	slices.SortStableFunc(copies, func(a, b fileCopy) int { return len(a.guest) - len(b.guest) }) // outer ones first
	for _, c := range copies {
		err := c.make(ctx, sb.Files())
		if errors.Is(err, fs.ErrPermission) {
			err = c.make(ctx, sb.Files().As("0"))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c fileCopy) make(ctx context.Context, files sandbox.Files) error {
	switch {
	case c.host != "":
		return c.copyUncovered(ctx, files, c.host, path.Clean(c.guest))
	case c.text != nil:
		return files.WriteFile(ctx, c.guest, []byte(*c.text), 0o444)
	}
	if err := files.Mkdir(ctx, c.guest, 0o755); err != nil {
		return err
	}
	return files.Chmod(ctx, c.guest, fs.ModeSticky|0o777)
}

// copyUncovered copies host, which is no link, to guest. It leaves out the mount points below, so that a project's
// files replace neither a volume's data nor what an anonymous volume keeps of the image.
func (c fileCopy) copyUncovered(ctx context.Context, files sandbox.Files, host, guest string) error {
	prefix := strings.TrimSuffix(guest, "/") + "/"
	isBelow := func(point string) bool { return point != guest && strings.HasPrefix(point, prefix) }
	if !slices.ContainsFunc(c.covered, isBelow) {
		return files.CopyIn(ctx, host, guest)
	}
	entries, err := os.ReadDir(host)
	if err != nil {
		return err
	}
	if err := files.Mkdir(ctx, guest, 0o755); err != nil {
		return err
	}
	for _, entry := range entries {
		from, to := filepath.Join(host, entry.Name()), path.Join(guest, entry.Name())
		switch {
		case slices.Contains(c.covered, to):
		case entry.Type() == fs.ModeSymlink:
			err = copyLink(ctx, files, from, to)
		case entry.IsDir():
			err = c.copyUncovered(ctx, files, from, to)
		case entry.Type().IsRegular():
			err = files.CopyIn(ctx, from, to)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// copyLink copies a link as such, where [sandbox.Files.CopyIn] would follow it.
func copyLink(ctx context.Context, files sandbox.Files, host, guest string) error {
	target, err := os.Readlink(host)
	if err != nil {
		return err
	}
	if err := files.Remove(ctx, guest); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return files.Symlink(ctx, target, guest)
}
