from autotest import autotest, random, random_bool, random_tensor, torch

nn = torch.nn


@autotest(n=13)
def test_linear():
    features = random(1, 9)
    return nn.Linear(features, random(1, 9), bias=random_bool()).to_global()(random_tensor(2, dim1=features))


@autotest(n=13)
def test_layer_norm():
    features = random(1, 9)
    return nn.LayerNorm(features)(random_tensor(2, dim1=features))


@autotest(n=13)
def test_batch_norm():
    features = random(1, 9)
    return nn.BatchNorm1d(features)(random_tensor(2, random(2, 9), features))


@autotest(n=13)
def test_embedding():
    words = random(1, 9)
    return nn.Embedding(words, random(1, 9)).to_global()(random_tensor(2, low=0, high=words, dtype=int))


@autotest(n=13)
def test_conv1d():
    channels = random(1, 5)
    return nn.Conv1d(channels, random(1, 5), 1).to_global()(random_tensor(3, dim1=channels))


@autotest(n=13)
def test_softmax():
    return nn.Softmax(dim=random(0, 2))(random_tensor(2))


@autotest(n=13)
def test_dropout():
    return nn.Dropout(random(0.1, 0.9))(random_tensor(2))


@autotest(n=6)
def test_training_step():
    features = random(1, 9)
    model = nn.Sequential(nn.Linear(features, 4), nn.GELU(), nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(random_tensor(2, dim1=features)).square().sum().backward()
    optimizer.step()
