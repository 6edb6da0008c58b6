//! Rewrites a parsed template so that `gotmpl` executes it as Prometheus would.
//!
//! `gotmpl` has no typed maps or methods, formats floats as Rust does, and detects an unknown name
//! only at execution. The rewrite inserts calls to internal functions that templates cannot name.

use std::{mem, sync::Arc};

use gotmpl::parse::{CommandNode, Expr, ListNode, Node, PipeNode, Pos, SmolStr};

use super::{
    VARIABLES,
    functions::{self, DISPLAY_FUNCTION, FIELD_FUNCTION},
};
use crate::{template::LIMIT_CHECK_FUNCTION, util::format_unknown_name};

type Result<T = ()> = std::result::Result<T, String>;

/// Rewrites `body` in place and returns its string literals.
pub fn rewrite_template(body: &mut ListNode) -> Result<Vec<Arc<str>>> {
    let mut rewriter = Rewriter { variables: vec!["$".into()], strings: Vec::new() };
    rewriter.rewrite_list(body)?;
    Ok(rewriter.strings)
}

struct Rewriter {
    /// The variables in scope.
    variables: Vec<SmolStr>,
    /// The string literals visited so far.
    strings: Vec<Arc<str>>,
}

impl Rewriter {
    fn rewrite_list(&mut self, list: &mut ListNode) -> Result {
        list.nodes.iter_mut().try_for_each(|node| self.rewrite_node(node))
    }

    fn rewrite_node(&mut self, node: &mut Node) -> Result {
        match node {
            Node::List(list) => self.rewrite_list(list)?,
            Node::Action(action) => {
                self.rewrite_pipe(&mut action.pipe)?;
                let final_function = if action.pipe.decl.is_empty() {
                    DISPLAY_FUNCTION
                } else {
                    LIMIT_CHECK_FUNCTION
                };
                action.pipe.commands.push(build_call(action.pos, final_function, []));
            }
            Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
                let outer_variable_count = self.variables.len();
                self.rewrite_pipe(&mut branch.pipe)?;
                self.rewrite_list(&mut branch.body)?;
                branch.else_body.iter_mut().try_for_each(|body| self.rewrite_list(body))?;
                self.variables.truncate(outer_variable_count);
            }
            Node::Template(invocation) => {
                let pipe =
                    invocation.pipe.get_or_insert(build_pipeline(invocation.pos, Vec::new()));
                self.rewrite_pipe(pipe)?;
                pipe.commands.push(build_call(invocation.pos, LIMIT_CHECK_FUNCTION, []));
            }
            Node::Text(_) | Node::Define(_) | Node::Break(_) | Node::Continue(_) => {}
        }
        Ok(())
    }

    /// Rewrites each command of `pipe`. A method call such as `.Time.Add x` becomes a function call
    /// whose first argument is the receiver.
    fn rewrite_pipe(&mut self, pipe: &mut PipeNode) -> Result {
        for (index, command) in pipe.commands.iter_mut().enumerate() {
            let has_argument = command.args.len() > 1 || index > 0;
            let field_path =
                command.args.first_mut().and_then(get_field_path).filter(|_| has_argument);
            let get_method = |name: &str| {
                functions::METHODS.iter().find(|(method_name, _)| *method_name == name)
            };
            let method_name =
                field_path.and_then(|path| path.pop_if(|name| get_method(name).is_some()));
            command.args.iter_mut().try_for_each(|argument| self.rewrite_expr(argument))?;
            if let Some((_, function)) = method_name.as_deref().and_then(get_method) {
                *command = build_call(command.pos, function, mem::take(&mut command.args));
            }
        }
        self.variables.extend(pipe.decl.iter().cloned());
        Ok(())
    }

    /// Rejects unknown functions and variables, and replaces a field access such as `.A.B` with a
    /// call to `FIELD_FUNCTION`.
    fn rewrite_expr(&mut self, expr: &mut Expr) -> Result {
        let pos = expr.pos();
        let path = get_field_path(expr).map(mem::take).unwrap_or_default();
        match expr {
            Expr::Identifier(_, name)
                if !functions::list_function_names().any(|known| known == name) =>
            {
                return Err(format_unknown_name(
                    "function",
                    name,
                    functions::list_function_names(),
                ));
            }
            Expr::Variable(_, name, _) if !self.variables.contains(name) => {
                let predefined =
                    VARIABLES.iter().map(|variable| variable.0).filter(|other| other != name);
                let known = self.variables.iter().map(|variable| &**variable).chain(predefined);
                return Err(format_unknown_name("variable", name, known));
            }
            Expr::String(_, string) => self.strings.push(Arc::clone(string)),
            Expr::Pipe(_, pipe) => self.rewrite_pipe(pipe)?,
            Expr::Field(..) => *expr = Expr::Dot(pos),
            Expr::Chain(_, base, _) => {
                *expr = mem::replace(base, Expr::Nil(pos));
                self.rewrite_expr(expr)?;
            }
            _ => {}
        }
        if !path.is_empty() {
            let names = path.iter().map(|name| Expr::String(pos, name.as_str().into()));
            let arguments = [mem::replace(expr, Expr::Nil(pos))].into_iter().chain(names);
            *expr = Expr::Pipe(
                pos,
                build_pipeline(pos, vec![build_call(pos, FIELD_FUNCTION, arguments)]),
            );
        }
        Ok(())
    }
}

/// Returns the names after the dots in `.A.B`, `$x.A.B` or `(x).A.B`.
fn get_field_path(expr: &mut Expr) -> Option<&mut Vec<SmolStr>> {
    match expr {
        Expr::Field(_, path) | Expr::Variable(_, _, path) | Expr::Chain(_, _, path) => Some(path),
        _ => None,
    }
}

fn build_call(pos: Pos, function: &str, arguments: impl IntoIterator<Item = Expr>) -> CommandNode {
    let args = [Expr::Identifier(pos, function.into())].into_iter().chain(arguments).collect();
    CommandNode { pos, args }
}

fn build_pipeline(pos: Pos, commands: Vec<CommandNode>) -> PipeNode {
    PipeNode { pos, decl: Vec::new(), commands, is_assign: false }
}
