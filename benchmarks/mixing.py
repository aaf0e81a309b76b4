"""Accuracy and training time of the default recipe, which mixes sizes only at the end, and of mixing in every batch."""

from dataclasses import replace

from common import create_trainer, measure_test_accuracy, parse_arguments, report_results

args = parse_arguments(__doc__, dataset="fashion-mnist", arch="residual13", limit=25_000, epochs=4, seeds="1,2")
RECIPE_VARIANTS = {
    "default": lambda recipe: recipe,
    "every batch": lambda recipe: replace(recipe, mixed_phase=1.0, mixed_weights=recipe.size_weights),
}

rows = []
for seed in map(int, args.seeds.split(",")):
    for name, modify_recipe in RECIPE_VARIANTS.items():
        trainer = create_trainer(
            args.dataset, args.arch, modify_recipe=modify_recipe, epochs=args.epochs, limit=args.limit, seed=seed
        )
        list(trainer.iterate_steps())
        sizes = trainer.record.main_size, trainer.record.sizes[-1]
        accuracies = {f"top-1 at {size}": measure_test_accuracy(trainer, size) for size in sizes}
        rows.append({"mixing": name, "seed": seed, "seconds": trainer.seconds, **accuracies})
report_results(args, "mixing", rows, arch=args.arch, images=args.limit, epochs=args.epochs)
