package compose

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"strconv"
	"strings"

	"github.com/compose-spec/compose-go/v2/interpolation"
	"github.com/compose-spec/compose-go/v2/template"
	"github.com/compose-spec/compose-go/v2/tree"
	"go.yaml.in/yaml/v3"

	"github.com/sandbox/sandbox"
)

// compose-go trusts its input, and a few lines can make it run for hours. This file counts the work before it is done.

const (
	maxBytes = 16 << 20
	maxNodes = 50_000
	maxDepth = 100
	// maxVisits bounds the nodes times the passes, and maxScanned the bytes times the passes.
	maxVisits  = 1_000_000
	maxScanned = 128 << 20
	// maxChainSteps bounds the search for a cycle among the dependencies.
	maxChainSteps = 10_000_000
	// nodesOfPort is the size of the mapping that each port of a range becomes.
	nodesOfPort = 10
)

var errTooCostly = fmt.Errorf("%w: the project is too large with its aliases, variables and ranges written out",
	sandbox.ErrLimit)

// A cost is the work that one project has asked for so far.
type cost struct {
	// bytes counts the text that is read, scanned or produced.
	bytes int
	// nodes counts the YAML nodes, each as often as aliases lead to it.
	nodes int
	// passes counts what may go over all the nodes again: documents, `extends`, and tags such as !reset.
	passes int
}

func (c *cost) check() error {
	passes := max(c.passes, 1)
	if c.bytes > min(maxBytes, maxScanned/passes) || c.nodes > min(maxNodes, maxVisits/passes) {
		return errTooCostly
	}
	return nil
}

func (c *cost) addBytes(n int) error {
	c.bytes += min(n, maxBytes+1)
	return c.check()
}

// addTemplate counts text that is to be interpolated. Each ${ in it has the rest scanned again.
func (c *cost) addTemplate(text string) error {
	return c.addBytes(min(strings.Count(text, "${"), maxBytes/(len(text)+1)+1) * len(text))
}

// lookUp returns a lookup that counts the values, and gives only empty ones once they are too many.
func (c *cost) lookUp(find func(string) (string, bool)) func(string) (string, bool) {
	return func(name string) (string, bool) {
		value, ok := find(name)
		if c.addBytes(len(value)) != nil {
			return "", true
		}
		return value, ok
	}
}

// parse returns the documents of a YAML file, and counts them.
func (c *cost) parse(text string) (documents []*yaml.Node, _ error) {
	decoder := yaml.NewDecoder(strings.NewReader(text))
	for {
		document := new(yaml.Node)
		err := decoder.Decode(document)
		if errors.Is(err, io.EOF) {
			return documents, nil
		}
		if err != nil {
			return nil, err
		}
		c.passes++
		if err := c.addNode(document, 0, 0); err != nil {
			return nil, err
		}
		documents = append(documents, document.Content...)
	}
}

// addNode counts a node with all below it. compose-go writes out the path of each, which has pathLength bytes.
func (c *cost) addNode(node *yaml.Node, depth, pathLength int) error {
	if depth > maxDepth {
		return errTooCostly
	}
	if node.Alias != nil {
		return c.addNode(node.Alias, depth+1, pathLength)
	}
	c.nodes++
	if node.Tag == "!reset" || node.Tag == "!override" {
		c.passes++
	}
	if err := c.addBytes(pathLength + len(node.Value)); err != nil {
		return err
	}
	for i, child := range node.Content {
		keyLength := 0
		if node.Kind == yaml.MappingNode && i%2 == 1 {
			key := node.Content[i-1]
			keyLength = len(cmp.Or(key.Alias, key).Value)
		}
		if err := c.addNode(child, depth+1, pathLength+keyLength); err != nil {
			return err
		}
	}
	return nil
}

// watch has interpolation count its own work, and that of the values which it yields.
func (c *cost) watch(o *interpolation.Options) {
	o.LookupValue = c.lookUp(o.LookupValue)
	o.Substitute = c.substitute
	o.TypeCastMapping = maps.Clone(o.TypeCastMapping)
	maps.Copy(o.TypeCastMapping, map[tree.Path]interpolation.Cast{
		"*.*.ports.[]": c.addPorts, "*.*.extends": c.addExtends, "*.*.extends.service": c.addExtends,
	})
}

func (c *cost) substitute(text string, lookUp template.Mapping) (string, error) {
	if c.addTemplate(text) != nil {
		return "", errTooCostly
	}
	result, err := template.Substitute(text, lookUp)
	if err != nil {
		return "", err
	}
	lookUp(result) // in `environment`, a name alone stands for its value
	return result, c.check()
}

func (c *cost) addExtends(service string) (any, error) {
	c.passes++
	return service, c.check()
}

// addPorts counts the guest's ports in [[ADDRESS:]HOST:]FIRST-LAST[/PROTOCOL].
func (c *cost) addPorts(entry string) (any, error) {
	guest, _, _ := strings.Cut(entry[strings.LastIndexByte(entry, ':')+1:], "/")
	bounds := strings.Split(guest, "-")
	if len(bounds) > 1 {
		first, _ := strconv.ParseUint(bounds[0], 10, 16) // compose-go refuses what is no port
		last, _ := strconv.ParseUint(bounds[1], 10, 16)
		c.nodes += nodesOfPort * max(0, int(last)-int(first))
	}
	return entry, c.check()
}

// checkChains refuses services with too many chains of dependencies, each of which compose-go follows to its end.
func checkChains(services map[string]any) error {
	left := maxChainSteps
	isOnChain := map[string]bool{}
	var follow func(name string) error
	follow = func(name string) error {
		if isOnChain[name] {
			return fmt.Errorf("the service %.80q depends on itself", name)
		}
		left -= len(isOnChain) + 1 // compose-go searches the chain at each step
		if left < 0 {
			return fmt.Errorf("%w: the services have too many chains of dependencies", sandbox.ErrLimit)
		}
		isOnChain[name] = true
		defer delete(isOnChain, name)
		service, _ := services[name].(map[string]any)
		dependencies, _ := service["depends_on"].(map[string]any)
		for dependency := range dependencies {
			if err := follow(dependency); err != nil {
				return err
			}
		}
		return nil
	}
	for name := range services {
		if err := follow(name); err != nil {
			return err
		}
	}
	return nil
}
