package trpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"path"
	"strings"

	"trpc.group/trpc-go/trpc-agent-go/codeexecutor"

	"github.com/sandbox/sandbox"
)

// These bound what one collection takes out of the guest, whatever it asks for.
const maxFiles, maxFileBytes, maxTotalBytes = 100, 64 << 20, 64 << 20

// defaultFileBytes is where a file is cut, unless a collection says otherwise.
const defaultFileBytes = 4 << 20

func (e engine) PutFiles(ctx context.Context, ws codeexecutor.Workspace, files []codeexecutor.PutFile) error {
	for _, file := range files {
		mode := fs.FileMode(file.Mode).Perm()
		if err := e.sb.Files().WriteFile(ctx, inside(ws, file.Path), file.Content, mode); err != nil {
			return err
		}
	}
	return nil
}

// StageDirectory copies a directory of the host, such as a skill's.
func (e engine) StageDirectory(
	ctx context.Context, ws codeexecutor.Workspace, from, to string, opts codeexecutor.StageOptions,
) error {
	if err := e.sb.Files().CopyIn(ctx, from, inside(ws, to)); err != nil || !opts.ReadOnly {
		return err
	}
	return e.run(ctx, "chmod", "-R", "a-w", inside(ws, to))
}

func (e engine) run(ctx context.Context, args ...string) error {
	result, err := e.sb.Exec(ctx, sandbox.Cmd{Args: args, Timeout: defaultTimeout, MaxCapture: 1024})
	if err == nil && result.ExitCode != 0 {
		return fmt.Errorf("%s failed: %q", args[0], result.Stderr)
	}
	return err
}

// StageInputs copies artifacts, and files of the workspace or its skills. It refuses host://, since a model chooses
// inputs.
func (e engine) StageInputs(ctx context.Context, ws codeexecutor.Workspace, inputs []codeexecutor.InputSpec) error {
	for _, input := range inputs {
		if err := e.stageInput(ctx, ws, input); err != nil {
			return fmt.Errorf("input %q: %w", input.From, err)
		}
	}
	return nil
}

func (e engine) stageInput(ctx context.Context, ws codeexecutor.Workspace, input codeexecutor.InputSpec) error {
	scheme, name, _ := strings.Cut(input.From, "://")
	target := func(name string) string {
		return inside(ws, cmp.Or(input.To, path.Join(codeexecutor.DirWork, "inputs", path.Base(name))))
	}
	switch scheme {
	case "artifact":
		name, version, err := codeexecutor.ParseArtifactRef(name)
		if err != nil {
			return err
		}
		if input.Pin && version == nil {
			if _, err := e.sb.Files().Stat(ctx, target(name)); err == nil { // it stays as it was first staged
				return nil
			}
		}
		data, _, _, err := codeexecutor.LoadArtifactHelper(ctx, name, version)
		if err != nil {
			return err
		}
		return e.sb.Files().WriteFile(ctx, target(name), data, 0)
	case "skill":
		name = path.Join(codeexecutor.DirSkills, name)
	case "workspace":
	default:
		return fmt.Errorf("%w: use artifact://, workspace:// or skill://", errors.ErrUnsupported)
	}
	if err := e.sb.Files().Mkdir(ctx, path.Dir(target(name)), 0); err != nil {
		return err
	}
	return e.run(ctx, "cp", "-RT", inside(ws, name), target(name))
}

func (e engine) Collect(
	ctx context.Context, ws codeexecutor.Workspace, globs []string,
) (all []codeexecutor.File, _ error) {
	manifest, err := e.CollectOutputs(ctx, ws, codeexecutor.OutputSpec{Globs: globs, Inline: true})
	for _, f := range manifest.Files {
		all = append(all, codeexecutor.File{
			Name: f.Name, Content: f.Content, MIMEType: f.MIMEType, SizeBytes: f.SizeBytes, Truncated: f.Truncated,
		})
	}
	return all, err
}

func (e engine) CollectOutputs(
	ctx context.Context, ws codeexecutor.Workspace, spec codeexecutor.OutputSpec,
) (manifest codeexecutor.OutputManifest, _ error) {
	room := min(cmp.Or(spec.MaxTotalBytes, maxTotalBytes), maxTotalBytes)
	perFile := min(cmp.Or(spec.MaxFileBytes, defaultFileBytes), maxFileBytes)
	seen := map[string]bool{}
	for _, glob := range codeexecutor.NormalizeGlobs(spec.Globs) {
		matches, hasMore, err := e.sb.Files().Search(ctx, ws.Path, sandbox.Search{Names: path.Clean(glob), All: true})
		if err != nil {
			return manifest, err
		}
		manifest.LimitsHit = manifest.LimitsHit || hasMore
		for _, m := range matches {
			if m.IsDir || seen[m.Path] {
				continue
			}
			seen[m.Path] = true
			if len(manifest.Files) >= min(cmp.Or(spec.MaxFiles, maxFiles), maxFiles) || room <= 0 {
				manifest.LimitsHit = true
				return manifest, nil
			}
			file, err := e.collectFile(ctx, ws, m.Path, min(perFile, room), spec)
			if err != nil {
				return manifest, err
			}
			room -= min(file.SizeBytes, perFile)
			manifest.LimitsHit = manifest.LimitsHit || file.Truncated
			manifest.Files = append(manifest.Files, file)
		}
	}
	return manifest, nil
}

// collectFile reads up to limit bytes of a file. It saves no artifact of a file that it has cut.
func (e engine) collectFile(
	ctx context.Context, ws codeexecutor.Workspace, name string, limit int64, spec codeexecutor.OutputSpec,
) (ref codeexecutor.FileRef, _ error) {
	info, err := e.sb.Files().Stat(ctx, inside(ws, name))
	if err != nil {
		return ref, err
	}
	file, err := e.sb.Files().Open(ctx, inside(ws, name))
	if err != nil {
		return ref, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, limit))
	if err != nil {
		return ref, err
	}
	size := max(info.Size, int64(len(data)))
	ref = codeexecutor.FileRef{
		Name: name, MIMEType: http.DetectContentType(data), SizeBytes: size, Truncated: size > int64(len(data)),
	}
	if spec.Inline {
		ref.Content = string(data)
	}
	switch {
	case spec.Save && ref.Truncated:
		return ref, fmt.Errorf("%w: %q has more than %d bytes, and is not saved", sandbox.ErrLimit, name, limit)
	case spec.Save:
		ref.SavedAs = spec.NameTemplate + name
		ref.Version, err = codeexecutor.SaveArtifactHelper(ctx, ref.SavedAs, data, ref.MIMEType)
	}
	return ref, err
}
