// Package devcontainer reads a devcontainer.json. Such a file comes from a checkout, so it grants nothing: what it asks
// of the host is left out, and listed.
package devcontainer

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tailscale/hujson"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/compose"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/decode"
)

// A Container is what a file describes, and may have.
type Container struct {
	// Checkout is the directory that the file belongs to. It is empty if the file is not in one of its usual places.
	Checkout string
	// Compose has files if the container is one of their services, which then says what Image and Build are.
	Compose compose.Options
	// Image is set, or else Build has a Dockerfile and its context, both inside the checkout.
	Image string
	Build build.Options
	User  string
	// Env has the variables that are known. DerivedEnv has the others, as a Dockerfile's ENV would write their values.
	Env, DerivedEnv map[string]string
	// Folder is where the container expects the checkout, and Dir is where commands start below it.
	Folder, Dir string
	Ports       []Port
	// OnCreate are run once, and OnStart at each start. The commands of one step run together.
	OnCreate, OnStart []Step
	// LeftOut has a sentence for each thing that the file asks for in vain.
	LeftOut []string
}

// A Port is one of the guest's, and the one on loopback that leads to it.
type Port struct{ Host, Guest int }

// A Step is one of the file's set-up commands, which may be several.
type Step struct {
	Name     string
	Commands [][]string
}

// IsFile reports whether a path has the name of such a file.
func IsFile(path string) bool {
	return strings.EqualFold(strings.TrimPrefix(filepath.Base(path), "."), "devcontainer.json")
}

// written has the members of a file that are obeyed.
type written struct {
	Image string
	Build struct {
		Dockerfile, Context, Target string
		Args                        map[string]string
		Options                     []any
	}
	// DockerFile and Context are the older form of those in Build.
	DockerFile, Context       string
	ContainerUser, RemoteUser string
	ContainerEnv, RemoteEnv   map[string]*string
	WorkspaceFolder           string
	ForwardPorts              []any
	AppPort                   any
	DockerComposeFile         any
	Service                   string
}

// hostsBusiness lists the members that ask something of the host, with the flag by which a user can give the like.
var hostsBusiness = []struct{ member, remedy string }{
	{"initializeCommand", "it would run on the host"},
	{"mounts", "use --bind or --volume"},
	{"workspaceMount", "the sandbox has a copy of the checkout"},
	{"runArgs", "use this command's flags"},
	{"privileged", "no sandbox is"},
	{"capAdd", "no sandbox gets more capabilities"},
	{"securityOpt", "use --allow-new-privileges for sudo"},
	{"hostRequirements", "use --memory and --cpus"},
	{"features", "install them in a Dockerfile"},
}

const maxFile, maxSubstituted, maxLeftOut = 1 << 20, 4 << 20, 100

// Load reads the file at path.
func Load(path string) (*Container, error) {
	c, err := load(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

func load(path string) (*Container, error) {
	// The checkout follows from the path as it was given, since .devcontainer itself may be a link.
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	c := &Container{Env: map[string]string{}, DerivedEnv: map[string]string{}}
	r := &reader{Container: c, dir: filepath.Dir(path)}
	checkout := checkoutOf(path)
	if r.top, err = hostfs.Resolve(cmp.Or(checkout, r.dir)); err != nil {
		return nil, err
	}
	if checkout != "" {
		c.Checkout = r.top
	}
	text, err := r.readJSON(filepath.Base(path))
	if err != nil {
		return nil, err
	}
	var members map[string]any
	var w written
	if err := errors.Join(json.Unmarshal(text, &members), json.Unmarshal(text, &w)); err != nil {
		if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			return nil, fmt.Errorf("%s cannot be a JSON %s", cmp.Or(wrong.Field, "the file"), wrong.Value)
		}
		return nil, err
	}
	for _, asked := range hostsBusiness {
		if !isEmpty(members[asked.member]) {
			r.leaveOut("%s is left out: %s", asked.member, asked.remedy)
		}
	}
	r.readFolder(w.WorkspaceFolder)
	c.User = r.substitute(cmp.Or(w.RemoteUser, w.ContainerUser))
	err = cmp.Or(r.readImage(w), r.readEnv(w), r.readPorts(w), r.readSteps(members))
	if r.substituted > maxSubstituted {
		return nil, fmt.Errorf("%w: its variables expand to more than %d MiB", sandbox.ErrLimit, maxSubstituted>>20)
	}
	return c, err
}

// isEmpty reports whether a JSON value asks for nothing.
func isEmpty(value any) bool {
	text, _ := json.Marshal(value) // it has been decoded from JSON
	return slices.Contains([]string{"null", "false", `""`, "[]", "{}"}, string(text))
}

// checkoutOf returns the directory that has .devcontainer.json or .devcontainer, if path is that file or lies there.
func checkoutOf(path string) string {
	dir := filepath.Dir(path)
	for _, candidate := range []string{dir, filepath.Dir(dir)} {
		if filepath.Base(candidate) == ".devcontainer" {
			return filepath.Dir(candidate)
		}
	}
	if strings.HasPrefix(filepath.Base(path), ".") {
		return dir
	}
	return ""
}

// A reader fills in a Container.
type reader struct {
	*Container
	// Relative paths start at dir, and none may lead out of top.
	dir, top string
	// substituted counts against maxSubstituted.
	substituted int
}

func (r *reader) leaveOut(format string, args ...any) {
	if sentence := fmt.Sprintf(format, args...); len(r.LeftOut) < maxLeftOut && !slices.Contains(r.LeftOut, sentence) {
		r.LeftOut = append(r.LeftOut, sentence)
	}
}

// resolve returns the host's path for one that the file names.
func (r *reader) resolve(name string) (string, error) {
	resolved, err := hostfs.Resolve(r.dir + string(filepath.Separator) + name)
	if err != nil || filepath.IsAbs(name) || !hostfs.Contains(r.top, resolved) {
		return "", fmt.Errorf("%.200q is not in %s, or leads out of it", name, r.top)
	}
	return resolved, nil
}

// readJSON returns a file's JSON without its comments and its trailing commas.
func (r *reader) readJSON(name string) ([]byte, error) {
	path, err := r.resolve(name)
	if err != nil {
		return nil, err
	}
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > maxFile {
		return nil, cmp.Or(err, fmt.Errorf("it is not a file of at most %d MiB", maxFile>>20))
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	text, err := hujson.Standardize([]byte(decode.Text(data) + "\n")) // a comment must end in a line break
	if err != nil {
		return nil, fmt.Errorf("not valid JSON: %s", strings.TrimPrefix(err.Error(), "hujson: "))
	}
	return text, nil
}

// readFolder sets Folder and Dir.
func (r *reader) readFolder(asked string) {
	r.Folder = path.Join("/workspaces", filepath.Base(r.top))
	if asked = r.substitute(asked); asked == "" {
		return
	}
	asked = path.Join("/", asked)
	for _, top := range []string{r.Folder, sandbox.WorkspaceDir} {
		if below, isBelow := strings.CutPrefix(asked+"/", top+"/"); isBelow {
			r.Folder, r.Dir = top, below
			return
		}
	}
	r.Folder = asked
}

func (r *reader) readImage(w written) (err error) {
	if w.DockerComposeFile != nil {
		return r.readCompose(w)
	}
	dockerfile := cmp.Or(w.Build.Dockerfile, w.DockerFile)
	if dockerfile == "" {
		r.Image = r.substitute(w.Image)
		if r.Image == "" {
			return errors.New("it names no image and no Dockerfile")
		}
		ref, err := imageref.Parse(r.Image)
		if err != nil || ref.Kind != imageref.Registry && ref.Kind != imageref.Built {
			return fmt.Errorf("the image %.200q is not a registry's, and not built:NAME", r.Image)
		}
		return nil
	}
	if len(w.Build.Options) > 0 {
		r.leaveOut("build.options is left out: use this command's flags")
	}
	r.Build = build.Options{Target: r.substitute(w.Build.Target), Args: map[string]string{}}
	for name, value := range w.Build.Args {
		r.Build.Args[name] = r.substitute(value)
	}
	if r.Build.File, err = r.resolve(dockerfile); err != nil {
		return err
	}
	r.Build.Context, err = r.resolve(cmp.Or(w.Build.Context, w.Context, "."))
	return err
}

func (r *reader) readPorts(w written) error {
	all := w.ForwardPorts
	if list, isList := w.AppPort.([]any); isList {
		all = append(all, list...)
	} else if w.AppPort != nil {
		all = append(all, w.AppPort)
	}
	const maxPorts, firstUnprivileged = 64, 1024
	if len(all) > maxPorts {
		return fmt.Errorf("%w: it has more than %d ports", sandbox.ErrLimit, maxPorts)
	}
	for _, entry := range all {
		text := strings.TrimPrefix(fmt.Sprint(entry), "localhost:")
		host, guest, hasBoth := strings.Cut(text, ":")
		if !hasBoth {
			guest = host
		}
		hostPort, hostErr := strconv.ParseUint(host, 10, 16)
		guestPort, guestErr := strconv.ParseUint(guest, 10, 16)
		port := Port{int(hostPort), int(guestPort)}
		if hostErr != nil || guestErr != nil || hostPort < firstUnprivileged || guestPort == 0 {
			r.leaveOut("the port %.40q is left out: use --publish", text)
		} else if !slices.Contains(r.Ports, port) {
			r.Ports = append(r.Ports, port)
		}
	}
	return nil
}

func (r *reader) readSteps(members map[string]any) (err error) {
	r.OnCreate, err = r.stepsOf(members, "onCreateCommand", "updateContentCommand", "postCreateCommand")
	if err != nil {
		return err
	}
	r.OnStart, err = r.stepsOf(members, "postStartCommand", "postAttachCommand")
	return err
}

// stepsOf reads members that are each a command, or an object of commands.
func (r *reader) stepsOf(members map[string]any, names ...string) (steps []Step, _ error) {
	for _, name := range names {
		commands, isObject := members[name].(map[string]any)
		if !isObject {
			commands = map[string]any{"": members[name]}
		}
		step := Step{Name: name}
		for _, key := range slices.Sorted(maps.Keys(commands)) {
			if isEmpty(commands[key]) {
				continue
			}
			args, ok := r.argsOf(commands[key])
			if !ok {
				return nil, fmt.Errorf("%s is not a text, a list of texts, or an object of those", name)
			}
			step.Commands = append(step.Commands, args)
		}
		if len(step.Commands) > 0 {
			steps = append(steps, step)
		}
	}
	return steps, nil
}

// argsOf reads a command, which is a text for the shell or a list of arguments.
func (r *reader) argsOf(command any) (args []string, ok bool) {
	list, isList := command.([]any)
	if !isList {
		list = []any{"/bin/sh", "-c", command}
	}
	for _, element := range list {
		arg, isText := element.(string)
		if !isText {
			return nil, false
		}
		args = append(args, r.substitute(arg))
	}
	return args, true
}

// readCompose notes the Compose files, which are one name or a list.
func (r *reader) readCompose(w written) error {
	names, isList := w.DockerComposeFile.([]any)
	if !isList {
		names = []any{w.DockerComposeFile}
	}
	if len(names) == 0 || w.Service == "" {
		return errors.New("dockerComposeFile needs a file, and a service")
	}
	r.Compose = compose.Options{Root: r.Checkout, Workspace: w.Service}
	for _, name := range names {
		file, err := r.resolve(fmt.Sprint(name))
		if err != nil {
			return err
		}
		r.Compose.Files = append(r.Compose.Files, file)
	}
	return nil
}
